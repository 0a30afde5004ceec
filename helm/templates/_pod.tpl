{{/* A pod template with one container, named after the component. Takes a dict:
root, component, values (the component's), args, and perhaps env, volumes, mounts, resources, labels,
container and spec (further fields), account (it calls the Kubernetes API) and image (it is not Foredraft). */}}
{{- define "foredraft.pod" -}}
{{- $ := .root }}
{{- $values := .values }}
{{- $env := .env | default list }}
{{- $envFrom := $values.envFrom | default list }}
{{- $volumes := .volumes | default list }}
{{- $mounts := .mounts | default list }}
{{- if not .image }}
{{- $env = concat (include "foredraft.commonEnv" $ | fromYamlArray) $env $.Values.env }}
{{- $envFrom = concat ($.Values.envFrom | default list) $envFrom }}
{{- $callsPods := not (has .component (list "prepare" "test")) }}
{{- if and $callsPods $.Values.podTlsSecret }}
{{- $env = append $env (dict "name" "FOREDRAFT_POD_TLS" "value" "/secrets/pod-tls") }}
{{- $volumes = append $volumes (dict "name" "pod-tls" "secret" (dict "secretName" $.Values.podTlsSecret)) }}
{{- $mounts = append $mounts (dict "name" "pod-tls" "mountPath" "/secrets/pod-tls" "readOnly" true) }}
{{- end }}
{{- if and $callsPods (not $.Values.insecure) }}
{{- $source := dict "secretKeyRef" (dict "name" (include "foredraft.secret" $) "key" "cluster-secret") }}
{{- $env = append $env (dict "name" "FOREDRAFT_POD_TOKEN" "valueFrom" $source) }}
{{- end }}
{{- $volumes = append $volumes (dict "name" "tmp" "emptyDir" dict) }}
{{- $mounts = append $mounts (dict "name" "tmp" "mountPath" "/tmp") }}
{{- end -}}
metadata:
  labels:
    {{- $own := include "foredraft.selector" (list $ .component) | fromYaml }}
    {{- merge $own (.labels | default dict) ($values.podLabels | default dict) ($.Values.commonLabels | default dict) | toYaml | nindent 4 }}
  {{- with $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- if $values.serviceAccountName }}
  serviceAccountName: {{ quote $values.serviceAccountName }}
  {{- else if .account }}
  serviceAccountName: {{ include "foredraft.fullname" $ }}-{{ .component }}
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
  {{- $placement := pick $values "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "schedulerName" }}
  {{- with merge (.spec | default dict) $placement }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- with $values.initContainers }}
  initContainers:
    {{- /* Without these the `restricted` level would refuse the pod. */}}
    {{- $restricted := dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) }}
    {{- range . }}
    - {{ set (deepCopy .) "securityContext" (.securityContext | default $restricted) | toJson }}
    {{- end }}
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
      {{- with $envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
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
      configMapKeyRef: {name: {{ include "foredraft.fullname" $ }}-commits, key: {{ include "foredraft.commitKey" (list $ $model) }}}
  {{- else }} []
  {{- end }}
{{- end }}

{{/* (name, a volume source or nothing): parts that mount it read-only at /NAME. */}}
{{- define "foredraft.readOnlyVolume" -}}
{{- $name := first . }}
{{- range $kind, $source := last . }}
{{- /* Otherwise a disk could not be attached to several nodes, and the kubelet would change its files' group. */}}
{{- if and (has $kind (list "persistentVolumeClaim" "csi" "nfs")) (not (hasKey $source "readOnly")) }}
{{- $source = set (deepCopy $source) "readOnly" true }}
{{- end }}
volumes: [{{ dict "name" $name $kind $source | toJson }}]
mounts: [{name: {{ $name }}, mountPath: /{{ $name }}, readOnly: true}]
{{- end }}
{{- end }}

{{/* (the parts from "foredraft.serving", scheme, liveness path, readiness path): makes its probes ask over HTTP,
since the kubelet's gRPC probes speak no TLS. */}}
{{- define "foredraft.probeByHttp" -}}
{{- range $name, $path := dict "startupProbe" (index . 2) "livenessProbe" (index . 2) "readinessProbe" (last .) }}
{{- $probe := unset (get (first $).container $name) "grpc" }}
{{- $_ := set $probe "httpGet" (dict "path" $path "port" 8000 "scheme" (index $ 1)) }}
{{- end }}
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
