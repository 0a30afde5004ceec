{{/* (root, component, the user's account or nothing, rules): lets that account, or a new one, do just that. */}}
{{- define "foredraft.account" -}}
{{- $ := first . }}
{{- $metadata := include "foredraft.metadata" (slice . 0 2) | nindent 2 }}
{{- $name := print (include "foredraft.fullname" $) "-" (index . 1) }}
{{- $given := index . 2 }}
{{- if not $given -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata }}
---
{{ end -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata }}
rules: {{- last . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $given | default $name | quote }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}

{{/* (root, component) */}}
{{- define "foredraft.disruptionBudget" -}}
{{- $budget := (get (first .).Values (last .)).disruptionBudget | default dict }}
{{- if dig "enabled" true $budget -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "foredraft.metadata" . | nindent 2 }}
spec:
  {{- omit $budget "enabled" | default (dict "maxUnavailable" 1) | toYaml | nindent 2 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "foredraft.selector" . | nindent 6 }}
{{- end }}
{{- end }}
