{{/* A valid Service name for any release, with room for KubeRay's suffixes. */}}
{{- define "instep.name" -}}
{{- $name := .Release.Name | replace "." "-" }}
{{- if not (hasPrefix "instep" $name) }}{{ $name = printf "instep-%s" $name }}{{ end }}
{{- if gt (len $name) 45 }}
{{- $name = printf "%s-%s" (trunc 38 $name) (sha256sum .Release.Name | trunc 6) }}
{{- end }}
{{- $name }}
{{- end }}

{{- define "instep.selector" -}}
app.kubernetes.io/name: instep
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ role). Pods carry no version label, so a new chart alone restarts none. */}}
{{- define "instep.roleSelector" -}}
{{ include "instep.selector" (first .) }}
app.kubernetes.io/component: {{ include "instep.component" . }}
{{- end }}

{{/* Takes (list $ role): the role, after the name of the variant if there is one. */}}
{{- define "instep.component" -}}
{{ with (first .).Variant }}{{ . }}-{{ end }}{{ last . }}
{{- end }}

{{/* Takes (list $ component...), and selects the pods of any of them. */}}
{{- define "instep.componentsSelector" -}}
matchLabels: {{- include "instep.selector" (first .) | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: {{ toJson (rest .) }}}
{{- end }}

{{/* Takes (list $ role). Kubernetes makes labels of it, and a LeaderWorkerSet adds to it first. */}}
{{- define "instep.poolName" -}}
{{- $name := printf "%s-%s" (include "instep.name" (first .)) (include "instep.component" .) }}
{{- $longest := gt (include "instep.nodes" . | int) 1 | ternary 47 63 }}
{{- if gt (len $name) $longest }}
{{- $name = printf "%s-%s" (trunc (sub $longest 7 | int) $name) (sha256sum $name | trunc 6) }}
{{- end }}
{{- $name }}
{{- end }}

{{/* Takes (list $ role). */}}
{{- define "instep.poolMetadata" -}}
{{- $metadata := include "instep.metadata" (list (first .) "") | fromYaml }}
{{- set $metadata "name" (include "instep.poolName" .) | toYaml }}
{{- end }}

{{/* Takes (list $ suffix). It ends inside the labels, so that more may follow. */}}
{{- define "instep.metadata" -}}
{{- $ := first . -}}
name: {{ include "instep.name" $ }}{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "instep.selector" $ | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  helm.sh/chart: {{ $.Chart.Name }}-{{ $.Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "instep.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* The routes that an Ingress or a Gateway carries. Not /metrics, which asks for no key. */}}
{{- define "instep.publicPaths" -}}
/v1 /v2 /health /infill /completion /rerank /tokenize /detokenize /tokenizer_info /version
{{- end }}

{{/* An upgrade that reuses older values has no ui, and gets the default. */}}
{{- define "instep.hasUi" -}}
{{ if ne (toString .Values.ui) "false" }}true{{ end }}
{{- end }}

{{/* Carried too, but not what lies under them. */}}
{{- define "instep.exactPaths" -}}
/openapi.json{{ if include "instep.hasUi" . }} /{{ end }}
{{- end }}

{{- define "instep.scheme" -}}
{{ if .Values.secrets.tls.name }}https{{ else }}http{{ end }}
{{- end }}
