{{- range .Values.extraObjects }}
---
{{- if kindIs "string" . }}
{{ tpl . $ }}
{{- else }}
{{- /* Not a template, since it may hold a chat template or an alert, whose braces are their own. */}}
{{ merge (deepCopy .) (dict "metadata" (dict "labels" ($.Values.commonLabels | default dict))) | toYaml }}
{{- end }}
{{- end }}
