{{/* A pod template with one container, named after the component. Takes a dict:
root, component, values (the component's), args, and perhaps env, volumes, mounts, resources, labels,
container and spec (further fields), account (it calls the Kubernetes API) and image (it is not Foredraft). */}}
{{- define "foredraft.pod" -}}
{{- $ := .root }}
{{- $values := .values }}
{{- $env := .env | default list }}
{{- $volumes := .volumes | default list }}
{{- $mounts := .mounts | default list }}
{{- if not .image }}
{{- $env = concat (include "foredraft.commonEnv" $ | fromYamlArray) $env $.Values.env }}
{{- if not (or $.Values.insecure (has .component (list "prepare" "test"))) }}
{{- $source := dict "secretKeyRef" (dict "name" (include "foredraft.secret" $) "key" "cluster-secret") }}
{{- $env = append $env (dict "name" "FOREDRAFT_POD_TOKEN" "valueFrom" $source) }}
{{- end }}
{{- $volumes = append $volumes (dict "name" "tmp" "emptyDir" dict) }}
{{- $mounts = append $mounts (dict "name" "tmp" "mountPath" "/tmp") }}
{{- end -}}
metadata:
  labels:
    {{- $own := include "foredraft.selector" (list $ .component) | fromYaml }}
    {{- merge $own (.labels | default dict) ($values.podLabels | default dict) | toYaml | nindent 4 }}
  {{- with $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- if .account }}
  serviceAccountName: {{ $.Release.Name }}-{{ .component }}
  {{- end }}
  automountServiceAccountToken: {{ .account | default false }}
  enableServiceLinks: false
  {{- $security := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
  {{- /* Otherwise every start would walk a shared model cache. */}}
  {{- $_ := set $security "fsGroupChangePolicy" "OnRootMismatch" }}
  securityContext: {{- mergeOverwrite $security ($.Values.podSecurityContext | default dict) | toYaml | nindent 4 }}
  {{- with $.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- $placement := pick $values "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
  {{- with merge (.spec | default dict) $placement }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: {{ .component }}
      image: {{ .image | default (include "foredraft.image" $) | quote }}
      imagePullPolicy: {{ $.Values.image.pullPolicy }}
      args: {{- concat .args ($values.args | default list) | toYaml | nindent 8 }}
      {{- /* The last of a name wins here, since server-side apply refuses a repeated one. */}}
      {{- $names := list }}
      {{- $variables := dict }}
      {{- range concat $env ($values.env | default list) }}
      {{- $names = append $names .name }}
      {{- $_ := set $variables .name . }}
      {{- end }}
      env:
        {{- range uniq $names }}
        - {{ get $variables . | toJson }}
        {{- end }}
      {{- with .resources | default $values.resources }}
      resources: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with concat $mounts ($values.volumeMounts | default list) }}
      volumeMounts: {{- toYaml . | nindent 8 }}
      {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      {{- with .container }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
  {{- with concat $volumes ($values.volumes | default list) }}
  volumes: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- define "foredraft.commonEnv" -}}
- {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
# The root is read-only, and Ray, Triton and Hugging Face all write under these two.
- {name: HOME, value: /tmp}
- {name: TMPDIR, value: /tmp}
# torch asks for the user's name, which an id assigned by the platform lacks.
- {name: USER, value: foredraft}
{{- end }}

{{/* Parts for "foredraft.pod", of a pod that reads a model's files. */}}
{{- define "foredraft.modelFiles" -}}
env:
  - {name: HF_HUB_CACHE, value: /models/hub}
  {{- with .Values.model.tokenSecret }}
  - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}}
  {{- end }}
volumes:
  - {{ merge (dict "name" "models") (.Values.model.cache | default (dict "emptyDir" dict)) | toJson }}
mounts:
  - {name: models, mountPath: /models}
{{- end }}

{{/* (root, `model` or `draftModel`, the arguments before its name, the flag for its revision):
the arguments and variables that name a model at the release's one commit. */}}
{{- define "foredraft.namedModel" -}}
{{- $ := first . }}
{{- $model := get $.Values (index . 1) }}
{{- $variable := print (index . 1 | snakecase | upper) "_COMMIT" }}
{{- $pinned := include "foredraft.isPinned" (slice . 0 2) }}
{{- $args := append (index . 2) $model.name }}
{{- if $pinned }}
{{- $args = append $args (printf "%s=$(%s)" (last .) $variable) }}
{{- else if $model.revision }}
{{- $args = append $args (print (last .) "=" $model.revision) }}
{{- end -}}
args: {{ toJson $args }}
env:
  {{- if $pinned }}
  - name: {{ $variable }}
    valueFrom:
      configMapKeyRef: {name: {{ $.Release.Name }}-commits, key: {{ include "foredraft.commitKey" (list $ $model) }}}
  {{- else }} []
  {{- end }}
{{- end }}

{{- define "foredraft.servedModel" -}}
{{- $parts := include "foredraft.namedModel" (list . "model" list "--revision") | fromYaml }}
{{- $name := print "--served-name=" (include "foredraft.servedNames" . | fromJsonArray | first) }}
{{- set $parts "args" (concat (slice $parts.args 0 1) (list $name) (rest $parts.args)) | toYaml }}
{{- end }}

{{/* (root, gRPC port, seconds between the pod's deletion and its SIGTERM): what serving pods share. */}}
{{- define "foredraft.serving" -}}
{{- $ := first . }}
{{- $port := index . 1 }}
{{- $linger := last . | int -}}
labels:
  foredraft/deployment: {{ include "foredraft.deployment" $ }}
args:
  - --port={{ $port }}
  - --http-port=8000
  {{- if $.Values.insecure }}
  - --insecure
  {{- end }}
  - --deployment={{ include "foredraft.deployment" $ }}
  - --drain-timeout={{ int $.Values.drainSeconds }}
spec:
  terminationGracePeriodSeconds: {{ add $linger $.Values.drainSeconds 15 }}
container:
  ports:
    - {name: grpc, containerPort: {{ $port }}, protocol: TCP}
    - {name: http, containerPort: 8000, protocol: TCP}
  startupProbe:
    grpc: {port: {{ $port }}, service: liveness}
    periodSeconds: 2
    timeoutSeconds: 5
    failureThreshold: {{ div (add1 $.Values.model.loadSeconds) 2 }}
  readinessProbe:
    grpc: {port: {{ $port }}}
    periodSeconds: 2
    timeoutSeconds: 5
    failureThreshold: 3
  livenessProbe:
    grpc: {port: {{ $port }}, service: liveness}
    periodSeconds: 10
    timeoutSeconds: 10
    failureThreshold: 6
  {{- if $linger }}
  lifecycle:
    preStop: {sleep: {seconds: {{ $linger }}}}
  {{- end }}
{{- end }}

{{/* Takes a list of parts, and gives "foredraft.pod" their sum: lists are joined and maps merged. */}}
{{- define "foredraft.podOf" -}}
{{- $sum := dict }}
{{- range . }}
{{- range $key, $part := . }}
{{- if not (hasKey $sum $key) }}
{{- $_ := set $sum $key $part }}
{{- else if kindIs "slice" $part }}
{{- $_ := set $sum $key (concat (get $sum $key) $part) }}
{{- else }}
{{- $_ := merge (get $sum $key) $part }}
{{- end }}
{{- end }}
{{- end }}
{{- include "foredraft.pod" $sum }}
{{- end }}

{{/* (root, component, rules): a service account that may do just that. */}}
{{- define "foredraft.account" -}}
{{- $ := first . }}
{{- $metadata := include "foredraft.metadata" (slice . 0 2) | nindent 2 }}
{{- $name := print $.Release.Name "-" (index . 1) -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata }}
---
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
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}

{{/* (root, component) */}}
{{- define "foredraft.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "foredraft.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "foredraft.selector" . | nindent 6 }}
{{- end }}
