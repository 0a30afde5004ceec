{{/* A helper with several arguments takes a list, and the first is the root context. */}}

{{/* Begins every name, and is the instance in every selector. So the selector under a given name never changes,
and the autoscaler can derive both from it. */}}
{{- define "foredraft.fullname" -}}
{{ .Values.fullnameOverride | default (list .Release.Name .Values.nameOverride | compact | join "-") }}
{{- end }}

{{- define "foredraft.releaseLabels" -}}
app.kubernetes.io/name: foredraft
app.kubernetes.io/instance: {{ include "foredraft.fullname" . | quote }}
{{- end }}

{{- define "foredraft.releaseSelector" -}}
app.kubernetes.io/name=foredraft,app.kubernetes.io/instance={{ include "foredraft.fullname" . }}
{{- end }}

{{/* (root, component) */}}
{{- define "foredraft.selector" -}}
{{ include "foredraft.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* (root, component, and the end of the name if that is not the component) */}}
{{- define "foredraft.metadata" -}}
{{- $ := first . -}}
name: {{ include "foredraft.fullname" $ }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- $own := include "foredraft.selector" (slice . 0 2) | fromYaml }}
  {{- $defaults := dict "app.kubernetes.io/version" $.Chart.AppVersion "app.kubernetes.io/managed-by" $.Release.Service }}
  {{- merge $own ($.Values.commonLabels | default dict) $defaults | toYaml | nindent 2 }}
{{- end }}

{{/* (root, a model's values, and a list of whatever else the name stands for) */}}
{{- define "foredraft.nameFor" -}}
{{- $ := first . }}
{{- $model := index . 1 }}
{{- $identity := concat (list $.Release.Namespace (include "foredraft.fullname" $) $model.name $model.revision) (last .) -}}
{{ include "foredraft.fullname" $ }}-{{ toJson $identity | sha256sum | trunc 12 }}
{{- end }}

{{/* The verifiers' flags that change the text. Defaults are left out, so they change no name. */}}
{{- define "foredraft.memoryFlags" -}}
{{- $flags := list }}
{{- with .Values.model }}
{{- if eq (toString .weights) "int8" }}{{ $flags = append $flags "--weights=int8" }}{{ end }}
{{- if eq (toString .kvCacheDtype) "int8" }}{{ $flags = append $flags "--kv-cache-dtype=int8" }}{{ end }}
{{- with .kvBudget }}{{ $flags = append $flags (print "--kv-budget=" (int .)) }}{{ end }}
{{- with .kvStatistics }}{{ $flags = concat $flags (list "--kv-statistics" .) }}{{ end }}
{{- end }}
{{- toJson $flags }}
{{- end }}

{{/* Stands for the release and its text. A router calls only pods that share it. Pods with the token refuse
those without, as do pods with a certificate. So turning either on or off rolls out as a change of model does. */}}
{{- define "foredraft.deployment" -}}
{{- $settings := include "foredraft.memoryFlags" . | fromJsonArray }}
{{- if not .Values.insecure }}{{ $settings = append $settings "pod-token" }}{{ end }}
{{- if .Values.podTlsSecret }}{{ $settings = append $settings "pod-tls" }}{{ end -}}
{{ include "foredraft.nameFor" (list . .Values.model $settings) }}
{{- end }}

{{/* (root, a model's values): where the ConfigMap holds its commit. */}}
{{- define "foredraft.commitKey" -}}
{{ include "foredraft.nameFor" (append . list) }}
{{- end }}

{{- define "foredraft.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{- define "foredraft.secret" -}}
{{ .Values.existingSecret | default (print (include "foredraft.fullname" .) "-secrets") }}
{{- end }}

{{/* The Secret that the Job puts an API key in. Empty if the user brings keys, or wants none. */}}
{{- define "foredraft.madeKeySecret" -}}
{{ if not (or .Values.insecure .Values.apiKeysSecret) }}{{ include "foredraft.fullname" . }}-api-key{{ end }}
{{- end }}

{{/* The model's names in the APIs, the main one first. */}}
{{- define "foredraft.servedNames" -}}
{{- $names := .Values.model.servedName | default .Values.model.name }}
{{- kindIs "slice" $names | ternary $names (list $names) | toJson }}
{{- end }}

{{/* Not empty if an Ingress or a Gateway leads to the routers. */}}
{{- define "foredraft.isProxied" -}}
{{ if or (.Values.ingress).enabled (.Values.gateway).enabled }}true{{ end }}
{{- end }}

{{/* The HTTP paths that a proxy passes on. /metrics needs no key, so it stays inside the cluster. */}}
{{- define "foredraft.publicPaths" -}}
[/v1, /tokenize, /detokenize, /health, /version, /openapi.json]
{{- end }}

{{- define "foredraft.mode" -}}
{{ .Values.autoscaling.mode | default "off" }}
{{- end }}

{{/* Not empty if verifiers read the draft model. Only they can tell whether it needs anything of them. */}}
{{- define "foredraft.mayReadFeatures" -}}
{{- with .Values.draftModel }}
{{- if and .name (or (ne (toString .restartsVerifiers) "false") (eq (toString .placement) "colocated")) }}true{{ end }}
{{- end }}
{{- end }}

{{/* The key of the draft model's values. The served model's own name stands for its MTP head, at its commit. */}}
{{- define "foredraft.draftKey" -}}
{{ and (eq .Values.draftModel.name .Values.model.name) (not .Values.draftModel.revision) | ternary "model" "draftModel" }}
{{- end }}

{{/* (root, `model` or `draftModel`): not empty if its revision can move, as a branch can, and pods must agree on it. */}}
{{- define "foredraft.isPinned" -}}
{{- $ := first . }}
{{- $model := get $.Values (last .) }}
{{- $fixed := or (hasPrefix "/" $model.name) (regexMatch "^[0-9a-f]{40}$" $model.revision) }}
{{- if and (not $fixed) (or (eq (last .) "model") (include "foredraft.mayReadFeatures" $)) }}true{{ end }}
{{- end }}

{{- define "foredraft.needsPin" -}}
{{ include "foredraft.isPinned" (list . "model") }}{{ include "foredraft.isPinned" (list . "draftModel") }}
{{- end }}

{{- define "foredraft.hasDrafters" -}}
{{ if and .Values.draftModel.name (ne (toString .Values.draftModel.placement) "colocated") }}true{{ end }}
{{- end }}

{{/* The seconds after which a terminating router has no connection that can bring a new request.
gRPC adds up to a tenth to a connection's age, and Services take a moment to drop an endpoint. */}}
{{- define "foredraft.routerLinger" -}}
{{ mulf .Values.router.maxConnectionAgeSeconds 1.1 | ceil | int | add 3 }}
{{- end }}

{{/* The seconds that one step of a rollout may take: a pod ends, and the next loads on its GPUs. */}}
{{- define "foredraft.rolloutStep" -}}
{{ add (include "foredraft.routerLinger" .) .Values.drainSeconds .Values.model.loadSeconds 300 }}
{{- end }}

{{/* The PromQL matchers for this release's series. */}}
{{- define "foredraft.series" -}}
namespace="{{ .Release.Namespace }}",service="{{ include "foredraft.fullname" . }}-metrics"
{{- end }}

{{/* The pools that exist, each with the autoscaler's flag for it. */}}
{{- define "foredraft.scaledPools" -}}
verifier: verifiers
{{- if .Values.prefill.enabled }}
prefill: prefill
{{- end }}
{{- if include "foredraft.hasDrafters" . }}
drafter: drafters
{{- end }}
{{- end }}
