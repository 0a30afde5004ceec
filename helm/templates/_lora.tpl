{{/* Where an admin may load adapters from. */}}
{{- define "foredraft.loraFolder" -}}
{{ with .Values.lora }}{{ .folder | default (empty .volume | ternary "" "/adapters") }}{{ end }}
{{- end }}

{{/* Parts of a router. Only routers are told the adapters, so a new one restarts no GPU pod. */}}
{{- define "foredraft.routerLora" -}}
{{ include "foredraft.readOnlyVolume" (list "adapters" (.Values.lora).volume) }}
{{- $args := list }}
{{- range $name, $path := (.Values.lora).adapters }}{{ $args = append $args (print "--lora=" $name "=" $path) }}{{ end }}
{{- with include "foredraft.loraFolder" . }}{{ $args = append $args (print "--lora-dir=" .) }}{{ end }}
args: {{ toJson $args }}
{{- end }}

{{/* Parts of a verifier or a prefill pod. */}}
{{- define "foredraft.verifierLora" -}}
{{- $lora := .Values.lora | default dict }}
{{ include "foredraft.readOnlyVolume" (list "adapters" $lora.volume) }}
{{- if or $lora.maxLoras $lora.adapters (include "foredraft.loraFolder" .) }}
args:
  - --max-loras={{ $lora.maxLoras | default 8 | int }}
  - --max-lora-rank={{ $lora.maxRank | default 64 | int }}
{{- end }}
{{- end }}
