{{- $id := list . "monitoring" }}
{{- $metadata := include "foredraft.metadata" $id | fromYaml }}
{{- $_ := mergeOverwrite $metadata.labels .Values.monitoring.labels (include "foredraft.selector" $id | fromYaml) }}
{{- $series := include "foredraft.series" . }}
apiVersion: v1
kind: Service
metadata: {{- include "foredraft.metadata" (append $id "metrics") | nindent 2 }}
spec:
  clusterIP: None
  # Pods that drain, and routers without a verifier, are the ones to look at.
  publishNotReadyAddresses: true
  selector: {{- include "foredraft.releaseLabels" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http, protocol: TCP}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "foredraft.selector" $id | nindent 6 }}
  endpoints:
    # Routers are scraped apart, since only they speak TLS and only they should see a key.
    - port: http
      interval: 15s
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_container_name], regex: router, action: keep}
      {{- if .Values.tlsSecret }}
      scheme: https
      # They are scraped by address, which their certificate does not name.
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
      {{- with .Values.monitoring.apiKeySecret }}
      authorization:
        credentials: {name: {{ quote . }}, key: api-key}
      {{- end }}
    - port: http
      interval: 15s
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_container_name], regex: router, action: drop}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  groups:
    - name: foredraft-{{ include "foredraft.fullname" . }}
      rules:
        {{- $alerts := .Files.Get "monitoring/alerts.yaml" | replace "$series" $series
          | replace "$firstTokenSeconds" (toString .Values.autoscaling.firstTokenSeconds)
          | replace "$tokenSeconds" (toString .Values.autoscaling.tokenSeconds) }}
        {{- range fromYamlArray $alerts }}
        {{- $_ := merge .labels (dict "namespace" $.Release.Namespace "release" (include "foredraft.fullname" $)) }}
        {{- toYaml (list .) | nindent 8 }}
        {{- end }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
{{- $panels := list }}
{{- range $index, $panel := .Files.Get "monitoring/panels.yaml" | replace "$series" $series | fromYamlArray }}
{{- $targets := list }}
{{- range $legend, $query := $panel.queries }}
{{- $targets = append $targets (dict "refId" (print "Q" (len $targets)) "expr" $query "legendFormat" $legend) }}
{{- end }}
{{- $panels = append $panels (dict
  "id" (add1 $index) "type" "timeseries" "title" $panel.title "targets" $targets
  "datasource" (dict "type" "prometheus" "uid" "${datasource}")
  "fieldConfig" (dict "defaults" (dict "unit" $panel.unit))
  "gridPos" (dict "w" 8 "h" 8 "x" (mod $index 3 | mul 8) "y" (div $index 3 | mul 8))) }}
{{- end }}
{{- $title := printf "Foredraft %s/%s" .Release.Namespace (include "foredraft.fullname" .) }}
{{- $_ := merge $metadata.labels (dict "grafana_dashboard" "1") }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- toYaml $metadata | nindent 2 }}
data:
  foredraft-{{ .Release.Namespace }}-{{ include "foredraft.fullname" . }}.json: |
    {{- dict "title" $title "uid" (sha256sum $title | trunc 20) "schemaVersion" 39 "refresh" "30s" "panels" $panels
      "templating" (dict "list" (list (dict "name" "datasource" "type" "datasource" "query" "prometheus")))
      | toPrettyJson | nindent 4 }}
{{- end }}
