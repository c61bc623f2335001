{{- if not .Values.secrets.rayToken.name }}
{{- $key := .Values.secrets.rayToken.key }}
{{- /* Kept across upgrades, or new pods could not join the old ones. */}}
{{- $present := lookup "v1" "Secret" .Release.Namespace (printf "%s-ray-token" (include "instep.name" .)) }}
apiVersion: v1
kind: Secret
metadata: {{- include "instep.metadata" (list . "-ray-token") | nindent 2 }}
data:
  {{ quote $key }}: {{ dig "data" $key (randAlphaNum 64 | b64enc) $present | quote }}
{{- end }}
