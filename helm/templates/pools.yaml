{{- /* The pools that run a model: verifier, prefill and drafter. */}}

{{- /* (root, component, its values) */}}
{{- define "foredraft.poolParts" -}}
{{- $ := first . }}
{{- $pool := last . -}}
args:
  - --host=$(POD_IP)
  - --device={{ $pool.device }}
env:
  - name: FOREDRAFT_CLUSTER_SECRET
    valueFrom: {secretKeyRef: {name: {{ include "foredraft.secret" $ | quote }}, key: cluster-secret}}
  {{- if $.Values.redis.urlSecret }}
  - name: FOREDRAFT_REDIS_URL
    valueFrom: {secretKeyRef: {name: {{ quote $.Values.redis.urlSecret }}, key: url}}
  {{- else if $.Values.redis.url }}
  - {name: FOREDRAFT_REDIS_URL, value: {{ quote $.Values.redis.url }}}
  {{- else }}
  - name: REDIS_PASSWORD
    valueFrom: {secretKeyRef: {name: {{ include "foredraft.secret" $ | quote }}, key: redis-password}}
  - name: FOREDRAFT_REDIS_URL
    value: redis://:$(REDIS_PASSWORD)@{{ include "foredraft.fullname" $ }}-redis.{{ $.Release.Namespace }}.svc:6379
  {{- end }}
volumes:
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $pool.sharedMemory }}}}
mounts:
  - {name: shm, mountPath: /dev/shm}
{{- if eq $pool.device "cuda" }}
{{- $gpus := $pool.tensorParallel | default 1 | int }}
{{- $resources := deepCopy ($pool.resources | default dict) }}
{{- $limits := set ($resources.limits | default dict) $pool.gpuResource $gpus }}
{{- $requests := $resources.requests | default dict }}
{{- /* Each rank is a process with its own CUDA context. One GPU's pod fits a node of 4 cores and 16 GB. */}}
{{- $defaults := dict "cpu" (mul 2 $gpus | add 1) "memory" (printf "%dGi" (mul 8 $gpus | add 4)) }}
{{- if eq (index . 1) "drafter" }}{{ $defaults = dict "cpu" 2 "memory" "8Gi" }}{{ end }}
{{- range $name, $amount := $defaults }}
{{- /* Kubernetes takes a lone limit as the request, and refuses a request above it. */}}
{{- if not (or (hasKey $requests $name) (hasKey $limits $name)) }}{{ $_ := set $requests $name $amount }}{{ end }}
{{- end }}
resources: {{ dict "requests" $requests "limits" $limits | toJson }}
{{- end }}
{{- end }}

{{- $pools := dict "verifier" .Values.verifier }}
{{- if .Values.prefill.enabled }}
{{- $_ := set $pools "prefill" (deepCopy .Values.verifier) }}
{{- range $key, $value := .Values.prefill }}
{{- $_ := set $pools.prefill $key $value }}
{{- end }}
{{- end }}
{{- if include "foredraft.hasDrafters" . }}
{{- $_ := set $pools "drafter" .Values.drafter }}
{{- end }}

{{- $mayReadFeatures := include "foredraft.mayReadFeatures" . }}
{{- $draft := include "foredraft.draftKey" . }}
{{- /* A draft model that verifiers are not told of takes the head's place, and is used whole. */}}
{{- $noMtp := or (eq (toString .Values.model.mtp) "false") (and .Values.draftModel.name (not $mayReadFeatures)) }}
{{- $colocated := and .Values.draftModel.name (not (include "foredraft.hasDrafters" .)) }}

{{- range $component, $pool := $pools }}
{{- $id := list $ $component }}
{{- $scaled := ne (include "foredraft.mode" $) "off" }}
{{- $fewest := ternary $pool.minReplicas $pool.replicas $scaled | int }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "foredraft.metadata" $id | nindent 2 }}
spec:
  {{- if not $scaled }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ include "foredraft.rolloutStep" $ }}
  strategy:
    {{- if eq $pool.device "cpu" }}
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
    {{- else if or (gt $fewest 1) (ne $component "verifier") }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    # Rounded down, so a lone verifier stays until its successor is ready, and several need no spare GPU.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 50%}
    {{- end }}
  selector:
    matchLabels: {{- include "foredraft.selector" $id | nindent 6 }}
  template:
    {{- $parts := list (dict "root" $ "component" $component "values" $pool) }}
    {{- $serving := dict }}
    {{- if eq $component "drafter" }}
    {{- $parts = append $parts (include "foredraft.namedModel" (list $ $draft (list "foredraft" "drafter") "--revision") | fromYaml) }}
    {{- if $mayReadFeatures }}
    {{- $parts = append $parts (include "foredraft.namedModel" (list $ "model" (list "--target") "--target-revision") | fromYaml) }}
    {{- end }}
    {{- $serving = include "foredraft.serving" (list $ 50071 0) | fromYaml }}
    {{- else }}
    {{- $flags := prepend (include "foredraft.memoryFlags" $ | fromJsonArray) (print "--tp=" (int $pool.tensorParallel)) }}
    {{- if ne (toString $pool.expertCache) "auto" }}{{ $flags = append $flags (print "--expert-cache=" $pool.expertCache) }}{{ end }}
    {{- /* At a change of model, the last old verifier must outlast the old routers' last new request. */}}
    {{- $linger := add (include "foredraft.routerLinger" $) 8 }}
    {{- if eq $component "prefill" }}{{ $flags = append $flags "--prefill-only" }}{{ $linger = 0 }}{{ end }}
    {{- $serving = include "foredraft.serving" (list $ 50061 $linger) | fromYaml }}
    {{- $parts = concat $parts (list
      (include "foredraft.namedModel" (list $ "model" (list "foredraft" "verifier") "--revision") | fromYaml)
      (dict "args" $flags)
      (include "foredraft.verifierLora" $ | fromYaml)) }}
    {{- if and $colocated (eq $component "verifier") }}
    {{- $parts = append $parts (include "foredraft.namedModel" (list $ $draft (list "--draft") "--draft-revision") | fromYaml) }}
    {{- else if $mayReadFeatures }}
    {{- $parts = append $parts (include "foredraft.namedModel" (list $ $draft (list "--features-for") "--features-revision") | fromYaml) }}
    {{- end }}
    {{- end }}
    {{- if $noMtp }}{{ $parts = append $parts (dict "args" (list "--no-mtp")) }}{{ end }}
    {{- if $.Values.podTlsSecret }}{{ include "foredraft.probeByHttp" (list $serving "HTTP" "/health" "/ready") }}{{ end }}
    {{- include "foredraft.podOf" (concat $parts (list
      $serving
      (include "foredraft.modelFiles" $ | fromYaml)
      (include "foredraft.readOnlyVolume" (list "weights" $.Values.model.volume) | fromYaml)
      (include "foredraft.poolParts" (list $ $component $pool) | fromYaml))) | nindent 4 }}
---
{{ include "foredraft.disruptionBudget" $id }}
{{- end }}
