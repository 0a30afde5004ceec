{{- /* (root, protocol, host, how many routes of its kind come before it): a route, up to its rules. */}}
{{- define "foredraft.route" -}}
{{- $ := first . -}}
apiVersion: gateway.networking.k8s.io/v1
kind: {{ index . 1 | upper }}Route
metadata:
  {{- include "foredraft.metadata" (list $ "router" (list (index . 1) (last .) | compact | join "-")) | nindent 2 }}
  {{- with $.Values.gateway.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs: {{- toYaml $.Values.gateway.parentRefs | nindent 4 }}
  hostnames: [{{ index . 2 | quote }}]
{{- end }}

{{- if (.Values.gateway).enabled }}
{{- $gateway := .Values.gateway }}
{{- $service := print (include "foredraft.fullname" .) "-router" }}
{{- $names := concat (include "foredraft.servedNames" . | fromJsonArray) ((.Values.lora).adapters | default dict | keys | sortAlpha) }}
{{- /* A route may hold 128 matches, and there is one for each path and name. */}}
{{- range $index, $some := chunk 20 ($gateway.modelHeader | empty | ternary (list "") $names) }}
---
{{ include "foredraft.route" (list $ "http" $gateway.host $index) }}
  rules:
    {{- range $path := include "foredraft.publicPaths" $ | fromYamlArray }}
    - matches:
        {{- range $name := $some }}
        - path: {type: PathPrefix, value: {{ print ($gateway.pathPrefix | default "") $path | quote }}}
          {{- with $gateway.modelHeader }}
          headers: [{name: {{ quote . }}, value: {{ quote $name }}}]
          {{- end }}
        {{- end }}
      {{- if $gateway.pathPrefix }}
      filters:
        - {type: URLRewrite, urlRewrite: {path: {type: ReplacePrefixMatch, replacePrefixMatch: {{ $path }}}}}
      {{- end }}
      # It covers the whole answer, and Envoy's default is 15 s.
      timeouts: {request: {{ $gateway.timeoutSeconds | default 3660 | int }}s}
      backendRefs: [{name: {{ $service }}, port: 8000}]
    {{- end }}
{{- end }}
{{- with $gateway.grpcHost }}
---
{{ include "foredraft.route" (list $ "grpc" . 0) }}
  rules:
    - backendRefs: [{name: {{ $service }}, port: 50051}]
{{- end }}
{{- with $gateway.caConfigMap }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata: {{- include "foredraft.metadata" (list $ "router") | nindent 2 }}
spec:
  targetRefs: [{group: "", kind: Service, name: {{ $service }}}]
  validation:
    hostname: {{ $service }}.{{ $.Release.Namespace }}.svc
    caCertificateRefs: [{group: "", kind: ConfigMap, name: {{ quote . }}}]
{{- end }}
{{- end }}
