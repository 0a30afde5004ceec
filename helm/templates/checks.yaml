{{- /* What a schema cannot say. */}}
{{- if not .Values.model.name }}
{{- fail "model.name is required: give a Hugging Face name or a folder, as in --set model.name=Qwen/Qwen3-8B" }}
{{- end }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" .Release.Name) }}
{{- fail "the release's name goes into Services' names: it needs a letter, then up to 39 letters, digits or dashes" }}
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
{{- end }}
{{- if and .Values.model.kvStatistics (not .Values.model.kvBudget) }}
{{- fail "model.kvStatistics needs model.kvBudget" }}
{{- end }}
{{- if and (eq (toString .Values.draftModel.placement) "colocated") (not .Values.draftModel.name) }}
{{- fail "draftModel.placement colocated needs draftModel.name" }}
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
