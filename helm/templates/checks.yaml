{{- /* What a schema cannot say. */}}
{{- if not .Values.model.name }}
{{- fail "model.name is required: give a Hugging Face name or a folder, as in --set model.name=Qwen/Qwen3-8B" }}
{{- end }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" (include "foredraft.fullname" .)) }}
{{- fail "the release's name, with any nameOverride or fullnameOverride, goes into Services' names: it needs a letter, then up to 39 letters, digits or dashes" }}
{{- end }}
{{- range $key := list "model" "draftModel" }}
{{- $model := get $.Values $key }}
{{- if and $model.revision (hasPrefix "/" $model.name) }}
{{- fail (printf "%s.revision is set, but %s.name is a folder" $key $key) }}
{{- end }}
{{- end }}
{{- range $key := list "router" "verifier" "prefill" "drafter" }}
{{- $pool := get $.Values $key }}
{{- if gt (int $pool.minReplicas) (int $pool.maxReplicas) }}
{{- fail (printf "%s.minReplicas is above %s.maxReplicas" $key $key) }}
{{- end }}
{{- if gt (omit ($pool.disruptionBudget | default dict) "enabled" | len) 1 }}
{{- fail (printf "%s.disruptionBudget takes minAvailable or maxUnavailable, not both" $key) }}
{{- end }}
{{- end }}
{{- if and .Values.model.kvStatistics (not .Values.model.kvBudget) }}
{{- fail "model.kvStatistics needs model.kvBudget" }}
{{- end }}
{{- if and (eq (include "foredraft.draftKey" .) "model") (not (include "foredraft.mayReadFeatures" .)) }}
{{- fail "draftModel.name names the served model, whose MTP head needs draftModel.restartsVerifiers" }}
{{- end }}
{{- if and .Values.insecure .Values.apiKeysSecret }}
{{- fail "set insecure or apiKeysSecret, not both" }}
{{- end }}
{{- if and .Values.monitoring.apiKeySecret (not .Values.monitoring.serviceMonitor) }}
{{- fail "monitoring.apiKeySecret needs monitoring.serviceMonitor" }}
{{- end }}
{{- if and .Values.redis.url .Values.redis.urlSecret }}
{{- fail "set redis.url or redis.urlSecret, not both" }}
{{- end }}
{{- if and (eq (include "foredraft.mode" .) "keda") (not .Values.autoscaling.prometheusUrl) }}
{{- fail "autoscaling.mode keda needs autoscaling.prometheusUrl" }}
{{- end }}
{{- range $key, $_ := include "foredraft.selector" (list . "any") | fromYaml }}
{{- if hasKey ($.Values.commonLabels | default dict) $key }}
{{- fail (printf "commonLabels cannot set %s, which selectors rely on" $key) }}
{{- end }}
{{- end }}
{{- $service := .Values.router.service }}
{{- if and .Values.insecure (not .Values.exposeWithoutKeys) (or (include "foredraft.isProxied" .) (ne $service.type "ClusterIP")) }}
{{- fail "with insecure, anyone who reaches the Ingress, Gateway or Service could use and administer the model: remove insecure, or set exposeWithoutKeys if something else checks callers" }}
{{- end }}
{{- if and $service.loadBalancerSourceRanges (ne $service.type "LoadBalancer") }}
{{- fail "router.service.loadBalancerSourceRanges needs router.service.type LoadBalancer" }}
{{- end }}
{{- if and $service.externalTrafficPolicy (eq $service.type "ClusterIP") }}
{{- fail "router.service.externalTrafficPolicy needs router.service.type LoadBalancer or NodePort" }}
{{- end }}
{{- range $key, $proxy := pick .Values "ingress" "gateway" }}
{{- if ($proxy).enabled }}
{{- if not $proxy.host }}
{{- fail (printf "%s.enabled needs %s.host" $key $key) }}
{{- else if eq $proxy.host (toString $proxy.grpcHost) }}
{{- fail (printf "%s.grpcHost must differ from %s.host, since a proxy may refuse both protocols on one name" $key $key) }}
{{- end }}
{{- end }}
{{- end }}
{{- if (.Values.gateway).enabled }}
{{- if not .Values.gateway.parentRefs }}
{{- fail "gateway.enabled needs gateway.parentRefs, as in --set gateway.parentRefs[0].name=public" }}
{{- end }}
{{- if and .Values.gateway.pathPrefix .Values.gateway.modelHeader }}
{{- fail "set gateway.pathPrefix or gateway.modelHeader, not both" }}
{{- end }}
{{- if ne (empty .Values.tlsSecret) (empty .Values.gateway.caConfigMap) }}
{{- fail "a Gateway reaches routers that speak TLS only if it trusts them: set both tlsSecret and gateway.caConfigMap, or neither" }}
{{- end }}
{{- end }}
{{- range include "foredraft.servedNames" . | fromJsonArray }}
{{- if hasKey (($.Values.lora).adapters | default dict) . }}
{{- fail (printf "lora.adapters has %s, which is a name of the model itself" .) }}
{{- end }}
{{- end }}
