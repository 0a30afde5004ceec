{{- if eq (include "foredraft.mode" .) "keda" }}
{{- /* Three quarters of a verifier's places. */}}
{{- $batch := eq .Values.verifier.device "cpu" | ternary "48" "192" }}
{{- $triggers := .Files.Get "monitoring/keda.yaml" | replace "$batch" $batch | replace "$series" (include "foredraft.series" .) | fromYaml }}
{{- range $component, $_ := include "foredraft.scaledPools" . | fromYaml }}
{{- $pool := get $.Values $component }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "foredraft.metadata" (list $ $component) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ include "foredraft.fullname" $ }}-{{ $component }}}
  # A pool without pods has no metrics to wake it.
  minReplicaCount: {{ max 1 $pool.minReplicas }}
  maxReplicaCount: {{ int $pool.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ int $.Values.autoscaling.scaleDownSeconds }}}
  triggers:
    {{- range get $triggers $component }}
    - type: prometheus
      name: {{ .name }}
      metadata:
        serverAddress: {{ quote $.Values.autoscaling.prometheusUrl }}
        query: {{ quote .query }}
        threshold: {{ quote .perPod }}
        # No data must not be read as no load.
        ignoreNullValues: "false"
    {{- end }}
{{- end }}
{{- end }}
