{{/* The chart's Valkey servers and their ports, as JSON: those for which no other Redis is given. */}}
{{- define "instep.valkeyServers" -}}
{{- $servers := dict }}
{{- if (.Values.valkey).enabled }}
{{- if not (or .Values.secrets.headRedis.name .Values.kuberay.enabled) }}{{ $_ := set $servers "head" 6379 }}{{ end }}
{{- if not .Values.secrets.contextStore.name }}{{ $_ := set $servers "contexts" 6380 }}{{ end }}
{{- end }}
{{- toJson $servers }}
{{- end }}

{{/* Takes (list $ variable). */}}
{{- define "instep.valkeyPassword" -}}
{{- $ := first . }}
{{- $secret := $.Values.secrets.valkey | default dict }}
{{- $name := $secret.name | default (printf "%s-valkey" (include "instep.name" $)) }}
{{- include "instep.secretEnv" (list (last .) (dict "name" $name "key" ($secret.key | default "password"))) }}
{{- end }}

{{/* Takes (list $ variable server secret): the URL in that secret, or else the chart's server's. */}}
{{- define "instep.redisEnv" -}}
{{- $ := first . }}
{{- $port := get (include "instep.valkeyServers" $ | fromJson) (index . 2) }}
{{- if $port }}
{{- include "instep.valkeyPassword" (list $ "VALKEY_PASSWORD") }}
- name: {{ index . 1 }}
  value: redis://:$(VALKEY_PASSWORD)@{{ include "instep.name" $ }}-valkey:{{ $port }}
{{- else }}
{{- include "instep.secretEnv" (list (index . 1) (last .)) }}
{{- end }}
{{- end }}

{{/* Takes a port. It fails while Valkey reads its files. */}}
{{- define "instep.valkeyPing" -}}
exec:
  command: [valkey-cli, -e, -p, {{ quote . }}, ping]
timeoutSeconds: 5
{{- end }}
