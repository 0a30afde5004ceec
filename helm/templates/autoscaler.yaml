{{- define "foredraft.autoscalerParts" -}}
args:
  - foredraft
  - autoscaler
  - {{ include "foredraft.fullname" . | quote }}
  - --namespace={{ .Release.Namespace }}
  - --host=$(POD_IP)
  - --port=50081
  {{- if .Values.insecure }}
  - --insecure
  {{- end }}
  {{- range $component, $flag := include "foredraft.scaledPools" . | fromYaml }}
  {{- $pool := get $.Values $component }}
  - --{{ $flag }}={{ int $pool.minReplicas }}:{{ int $pool.maxReplicas }}
  {{- end }}
  - --first-token-seconds={{ .Values.autoscaling.firstTokenSeconds }}
  - --token-seconds={{ .Values.autoscaling.tokenSeconds }}
  - --scale-down-seconds={{ .Values.autoscaling.scaleDownSeconds }}
{{- $live := "grpc: {port: 50081, service: liveness}" }}
{{- $ready := "grpc: {port: 50081}" }}
{{- /* The kubelet has no certificate, and the autoscaler no HTTP port. */}}
{{- if .Values.podTlsSecret }}{{ $live = "tcpSocket: {port: 50081}" }}{{ $ready = $live }}{{ end }}
container:
  startupProbe: { {{- $live }}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 60}
  readinessProbe: { {{- $ready }}, periodSeconds: 2, timeoutSeconds: 5}
  livenessProbe: { {{- $live }}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
{{- end }}

{{- define "foredraft.autoscalerRules" -}}
# Patching is for the annotation that has idle pods removed first. RBAC cannot narrow it by label.
- {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "foredraft.fullname" . }}-autoscaler]
  verbs: [get, patch]
- apiGroups: [apps]
  resources: [deployments/scale]
  resourceNames:
    {{- range $component, $_ := include "foredraft.scaledPools" . | fromYaml }}
    - {{ include "foredraft.fullname" $ }}-{{ $component }}
    {{- end }}
  verbs: [get, patch]
{{- end }}

{{- if eq (include "foredraft.mode" .) "builtin" }}
{{- $id := list . "autoscaler" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "foredraft.metadata" $id | nindent 2 }}
spec:
  # A rollout or a lost node can still leave two running, hence the Lease.
  replicas: 1
  selector:
    matchLabels: {{- include "foredraft.selector" $id | nindent 6 }}
  template:
    {{- include "foredraft.podOf" (list
      (dict "root" . "component" "autoscaler" "values" .Values.autoscaling "account" true)
      (include "foredraft.autoscalerParts" . | fromYaml)) | nindent 4 }}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {{- include "foredraft.metadata" $id | nindent 2 }}
---
{{ include "foredraft.account" (list . "autoscaler" .Values.autoscaling.serviceAccountName (include "foredraft.autoscalerRules" .)) }}
{{- end }}
