{{- $address := printf "--address=%s-router.%s.svc:50051" .Release.Name .Release.Namespace }}
{{- $pod := include "foredraft.pod" (dict
  "root" . "component" "test" "values" (pick .Values.router "nodeSelector" "tolerations" "resources")
  "args" (list "foredraft" "generate" "Say hello." "--max-tokens=16" "--json" $address)
  "spec" (dict "restartPolicy" "Never" "activeDeadlineSeconds" 300)) | fromYaml }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "foredraft.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec: {{- toYaml $pod.spec | nindent 2 }}
