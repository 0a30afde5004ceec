{{/* A helper with several arguments takes a list, and the first is the root context. */}}

{{- define "foredraft.releaseLabels" -}}
app.kubernetes.io/name: foredraft
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "foredraft.releaseSelector" -}}
app.kubernetes.io/name=foredraft,app.kubernetes.io/instance={{ .Release.Name }}
{{- end }}

{{/* (root, component) */}}
{{- define "foredraft.selector" -}}
{{ include "foredraft.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* (root, component, and the end of the name if that is not the component) */}}
{{- define "foredraft.metadata" -}}
{{- $ := first . -}}
name: {{ $.Release.Name }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "foredraft.selector" (slice . 0 2) | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{/* Stands for the release and its model. A router calls only pods that share it. */}}
{{- define "foredraft.deployment" -}}
{{- $identity := list .Release.Namespace .Release.Name .Values.model.name .Values.model.revision -}}
{{ .Release.Name }}-{{ toJson $identity | sha256sum | trunc 12 }}
{{- end }}

{{- define "foredraft.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{- define "foredraft.secret" -}}
{{ .Values.existingSecret | default (print .Release.Name "-secrets") }}
{{- end }}

{{- define "foredraft.mode" -}}
{{ .Values.autoscaling.mode | default "off" }}
{{- end }}

{{/* Not empty if the model's revision can move, as a branch can. */}}
{{- define "foredraft.needsPin" -}}
{{- with .Values.model }}
{{- if not (or (hasPrefix "/" .name) (regexMatch "^[0-9a-f]{40}$" .revision)) }}true{{ end }}
{{- end }}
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
namespace="{{ .Release.Namespace }}",service="{{ .Release.Name }}-metrics"
{{- end }}

{{/* The pools that exist, each with the autoscaler's flag for it. */}}
{{- define "foredraft.scaledPools" -}}
verifier: verifiers
{{- if .Values.prefill.enabled }}
prefill: prefill
{{- end }}
{{- if .Values.draftModel.name }}
drafter: drafters
{{- end }}
{{- end }}
