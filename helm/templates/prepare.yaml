{{- /* Random secrets and a branch's commit would render differently each time. So the chart makes empty
holders, a Job fills them once, and the other pods wait for the keys. */}}
{{- $id := list . "prepare" }}
{{- $args := list }}
{{- $rules := list }}
{{- $rule := dict "apiGroups" (list "") "verbs" (list "get" "patch") }}
{{- if not .Values.existingSecret }}
{{- $name := include "foredraft.secret" . }}
{{- $args = append $args (print "--secret=" $name) }}
{{- $rules = append $rules (merge (dict "resources" (list "secrets") "resourceNames" (list $name)) $rule) }}
apiVersion: v1
kind: Secret
metadata: {{- include "foredraft.metadata" (append $id "secrets") | nindent 2 }}
{{- end }}
{{- with include "foredraft.madeKeySecret" . }}
{{- $args = append $args (print "--api-key-secret=" .) }}
{{- $rules = append $rules (merge (dict "resources" (list "secrets") "resourceNames" (list .)) $rule) }}
---
# Apart from the pods' secrets, so that someone may be allowed to read only this.
apiVersion: v1
kind: Secret
metadata: {{- include "foredraft.metadata" (append $id "api-key") | nindent 2 }}
{{- end }}
---
# It stays whatever the model is, so that a rollback finds its commit.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "foredraft.metadata" (append $id "commits") | nindent 2 }}
{{- if include "foredraft.needsPin" . }}
{{- $name := print (include "foredraft.fullname" .) "-commits" }}
{{- $args = append $args (print "--config-map=" $name) }}
{{- with .Values.model.revision }}{{ $args = append $args (print "--revision=" .) }}{{ end }}
{{- if and (ne (include "foredraft.draftKey" .) "model") (include "foredraft.isPinned" (list . "draftModel")) }}
{{- $key := include "foredraft.commitKey" (list . .Values.draftModel) }}
{{- $args = concat $args (list (print "--draft=" .Values.draftModel.name) (print "--draft-key=" $key)) }}
{{- with .Values.draftModel.revision }}{{ $args = append $args (print "--draft-revision=" .) }}{{ end }}
{{- end }}
{{- $rules = append $rules (merge (dict "resources" (list "configmaps") "resourceNames" (list $name)) $rule) }}
{{- end }}
{{- if $args }}
{{- $command := list "foredraft" "prepare" .Values.model.name
  (print "--namespace=" .Release.Namespace) (print "--deployment=" (include "foredraft.commitKey" (list . .Values.model))) }}
{{- $values := pick .Values.router "nodeSelector" "tolerations" "schedulerName" "podAnnotations" "podLabels" "env" "envFrom" "volumes" "volumeMounts" "resources" }}
{{- $pod := include "foredraft.podOf" (list
  (dict "root" . "component" "prepare" "values" $values "account" true "args" (concat $command $args))
  (dict "spec" (dict "restartPolicy" "OnFailure"))
  (include "foredraft.modelFiles" . | fromYaml)) }}
---
{{ include "foredraft.account" (list . "prepare" "" (toYaml $rules)) }}
---
apiVersion: batch/v1
kind: Job
# A Job's pod cannot be changed, so another pod makes another Job.
metadata: {{- include "foredraft.metadata" (append $id (print "prepare-" (sha256sum $pod | trunc 8))) | nindent 2 }}
spec:
  backoffLimit: 20
  template: {{- $pod | nindent 4 }}
{{- end }}
