{{- define "foredraft.routerSecurity" -}}
{{- $made := include "foredraft.madeKeySecret" . }}
{{- $secrets := dict "api-keys" (.Values.apiKeysSecret | default $made) "tls" .Values.tlsSecret }}
args:
  {{- if not .Values.insecure }}
  - --api-keys=/secrets/api-keys/api-keys.toml
  {{- end }}
  {{- if .Values.tlsSecret }}
  - --tls-cert=/secrets/tls/tls.crt
  - --tls-key=/secrets/tls/tls.key
  {{- end }}
volumes:
  {{- range $name, $secret := $secrets }}{{ if $secret }}
  - name: {{ $name }}
    secret:
      secretName: {{ quote $secret }}
      {{- if eq $secret $made }}
      # Naming the file holds the pod back until the Job has written it.
      items: [{key: api-keys.toml, path: api-keys.toml}]
      {{- end }}
  {{- end }}{{ end }}
mounts:
  {{- range $name, $secret := $secrets }}{{ if $secret }}
  - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
  {{- end }}{{ end }}
{{- end }}

{{- define "foredraft.routerSpread" -}}
spec:
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      # A cluster of one node must still run them all.
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "foredraft.selector" (list . "router") | nindent 10 }}
      # The old routers of a rollout are about to go, so they do not count.
      matchLabelKeys: [pod-template-hash]
{{- end }}

{{- $serving := include "foredraft.serving" (list . 50051 (include "foredraft.routerLinger" .)) | fromYaml }}
{{- if .Values.tlsSecret }}{{ include "foredraft.probeByHttp" (list $serving "HTTPS" "/metrics" "/health") }}{{ end }}
{{- $security := dict }}
{{- if or (not .Values.insecure) .Values.tlsSecret }}{{ $security = include "foredraft.routerSecurity" . | fromYaml }}{{ end }}
{{- $router := .Values.router }}
{{- $spread := dict }}
{{- if not (hasKey $router "topologySpreadConstraints") }}{{ $spread = include "foredraft.routerSpread" . | fromYaml }}{{ end }}
{{- $id := list . "router" }}
{{- $scaled := ne (include "foredraft.mode" .) "off" }}
{{- $verifiers := ternary .Values.verifier.maxReplicas .Values.verifier.replicas $scaled }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "foredraft.metadata" $id | nindent 2 }}
spec:
  {{- if not $scaled }}
  replicas: {{ int $router.replicas }}
  {{- end }}
  # After a change of model, new routers are ready only once half of the verifiers have rolled. All of them
  # stand by, and take over together.
  progressDeadlineSeconds: {{ mul (include "foredraft.rolloutStep" .) (div $verifiers 2 | add1) }}
  strategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "foredraft.selector" $id | nindent 6 }}
  template:
    {{- /* Every interface, since `kubectl port-forward` calls loopback. */}}
    {{- $flags := list
      "--host=0.0.0.0"
      (print "--namespace=" .Release.Namespace)
      (print "--pods=" (include "foredraft.releaseSelector" .))
      (print "--max-connection-age=" (int $router.maxConnectionAgeSeconds)) }}
    {{- range include "foredraft.servedNames" . | fromJsonArray }}
    {{- $flags = append $flags (print "--served-name=" .) }}
    {{- end }}
    {{- if eq (toString .Values.model.generationConfig) "none" }}
    {{- $flags = append $flags "--generation-config=none" }}
    {{- end }}
    {{- include "foredraft.podOf" (list
      (dict "root" . "component" "router" "values" $router "account" true)
      (include "foredraft.modelFiles" . | fromYaml)
      (include "foredraft.readOnlyVolume" (list "weights" .Values.model.volume) | fromYaml)
      (include "foredraft.namedModel" (list . "model" (list "foredraft" "router") "--revision") | fromYaml)
      (include "foredraft.routerLora" . | fromYaml)
      $serving
      $security
      $spread
      (dict "args" $flags)) | nindent 4 }}
{{- range $name := list "router" "router-headless" }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "foredraft.metadata" (append $id $name) | nindent 2 }}
  {{- if and (eq $name "router") $router.service.annotations }}
  annotations: {{- toYaml $router.service.annotations | nindent 4 }}
  {{- end }}
spec:
  {{- if eq $name "router" }}
  type: {{ $router.service.type }}
  {{- with $router.service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- /* Local keeps a client's address, by which the NetworkPolicy admits it. */}}
  {{- with $router.service.externalTrafficPolicy | default (empty $router.service.loadBalancerSourceRanges | ternary "" "Local") }}
  externalTrafficPolicy: {{ . }}
  {{- end }}
  {{- else }}
  clusterIP: None
  {{- end }}
  selector: {{- include "foredraft.selector" $id | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, protocol: TCP, appProtocol: {{ $.Values.tlsSecret | empty | ternary "kubernetes.io/h2c" "https" }}}
    - {name: http, port: 8000, targetPort: http, protocol: TCP, appProtocol: {{ $.Values.tlsSecret | empty | ternary "http" "https" }}}
{{- end }}
---
{{ include "foredraft.account" (list . "router" $router.serviceAccountName `- {apiGroups: [""], resources: [pods], verbs: [list, watch]}`) }}
---
{{ include "foredraft.disruptionBudget" $id }}
{{- if $scaled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "foredraft.metadata" $id | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "foredraft.fullname" . }}-router}
  minReplicas: {{ int $router.minReplicas }}
  maxReplicas: {{ int $router.maxReplicas }}
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}
{{- end }}
