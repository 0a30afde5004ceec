{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "foredraft.metadata" (list . "network" "internal") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "foredraft.releaseLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # On every port, since Gloo, NCCL and Ray pick theirs at random.
    - from:
        - podSelector:
            matchLabels: {{- include "foredraft.releaseLabels" . | nindent 14 }}
            matchExpressions:
              - key: app.kubernetes.io/component
                operator: In
                values: [router, verifier, prefill, drafter, autoscaler]
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - {port: 8000, protocol: TCP}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "foredraft.metadata" (list . "network" "clients") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "foredraft.selector" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "foredraft.selector" (list . "test") | nindent 14 }}
        {{- with .Values.networkPolicy.clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if include "foredraft.isProxied" . }}
        {{- .Values.networkPolicy.proxies | default (list (dict "namespaceSelector" dict)) | toYaml | nindent 8 }}
        {{- end }}
        {{- range .Values.router.service.loadBalancerSourceRanges }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      ports:
        - {port: 50051, protocol: TCP}
        - {port: 8000, protocol: TCP}
{{- end }}
