{{- if (.Values.ingress).enabled }}
{{- $ingress := .Values.ingress }}
{{- $seconds := $ingress.timeoutSeconds | default 3660 | int | toString }}
{{- /* An Ingress for each protocol, since a controller is told the protocol by an annotation. */}}
{{- range $port, $host := dict "http" $ingress.host "grpc" $ingress.grpcHost }}
{{- if $host }}
{{- $grpc := eq $port "grpc" }}
{{- /* By default nginx holds tokens back, gives up after a minute of silence, and refuses a body over 1 MB. */}}
{{- $annotations := dict
  "nginx.ingress.kubernetes.io/backend-protocol" (print (upper $port) (empty $.Values.tlsSecret | ternary "" "S"))
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" $seconds
  "nginx.ingress.kubernetes.io/proxy-send-timeout" $seconds
  "nginx.ingress.kubernetes.io/proxy-body-size" "16m" }}
{{- $_ := mergeOverwrite $annotations ($ingress.annotations | default dict) (and $grpc $ingress.grpcAnnotations | default dict) }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "foredraft.metadata" (list $ "router" $port) | nindent 2 }}
  annotations: {{- toYaml $annotations | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          {{- range ternary (list "/") (include "foredraft.publicPaths" $ | fromYamlArray) $grpc }}
          - path: {{ . }}
            {{- /* Some versions of ingress-nginx refuse a dot in a Prefix. */}}
            pathType: {{ contains "." . | ternary "ImplementationSpecific" "Prefix" }}
            backend:
              service: {name: {{ include "foredraft.fullname" $ }}-router, port: {name: {{ $port }}}}
          {{- end }}
{{- end }}
{{- end }}
{{- end }}
