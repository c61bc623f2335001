{{/* Takes (list $ suffix key). Kept across upgrades, or new pods could not join the old ones. */}}
{{- define "instep.randomSecret" -}}
{{- $ := first . }}
{{- $suffix := index . 1 }}
{{- $present := lookup "v1" "Secret" $.Release.Namespace (print (include "instep.name" $) $suffix) -}}
apiVersion: v1
kind: Secret
metadata: {{- include "instep.metadata" (list $ $suffix) | nindent 2 }}
data:
  {{ last . | quote }}: {{ dig "data" (last .) (randAlphaNum 64 | b64enc) $present | quote }}
{{- end }}

{{- $secrets := .Values.secrets }}
{{- if not $secrets.rayToken.name }}
---
{{ include "instep.randomSecret" (list . "-ray-token" $secrets.rayToken.key) }}
{{- end }}
{{- if and (include "instep.valkeyServers" . | fromJson) (not ($secrets.valkey).name) }}
---
{{ include "instep.randomSecret" (list . "-valkey" (($secrets.valkey).key | default "password")) }}
{{- end }}
