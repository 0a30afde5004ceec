{{- $address := printf "--address=%s-router.%s.svc:50051" (include "foredraft.fullname" .) .Release.Namespace }}
{{- $env := list }}
{{- $volumes := list }}
{{- $mounts := list }}
{{- with .Values.apiKeysSecret | default (include "foredraft.madeKeySecret" .) }}
{{- $source := dict "secretKeyRef" (dict "name" . "key" (empty $.Values.apiKeysSecret | ternary "api-key" "test-key")) }}
{{- $env = append $env (dict "name" "FOREDRAFT_API_KEY" "valueFrom" $source) }}
{{- end }}
{{- with .Values.tlsSecret }}
{{- $env = append $env (dict "name" "FOREDRAFT_TLS" "value" "/tls/ca.crt") }}
{{- $secret := dict "secretName" . "items" (list (dict "key" "ca.crt" "path" "ca.crt")) }}
{{- $volumes = list (dict "name" "tls" "secret" $secret) }}
{{- $mounts = list (dict "name" "tls" "mountPath" "/tls" "readOnly" true) }}
{{- end }}
{{- $pod := include "foredraft.pod" (dict
  "env" $env "volumes" $volumes "mounts" $mounts
  "root" . "component" "test" "values" (pick .Values.router "nodeSelector" "tolerations" "schedulerName" "resources")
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
