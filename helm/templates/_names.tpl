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
app.kubernetes.io/component: {{ last . }}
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

{{- define "instep.scheme" -}}
{{ if .Values.secrets.tls.name }}https{{ else }}http{{ end }}
{{- end }}
