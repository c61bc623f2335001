{{/* Takes (list $ hostnames). It ends inside the spec. */}}
{{- define "instep.routeHead" -}}
{{- $gateway := (first .).Values.gateway -}}
metadata:
  {{- include "instep.metadata" (list (first .) "") | nindent 2 }}
  {{- with $gateway.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs: {{- toYaml $gateway.parentRefs | nindent 4 }}
  {{- with last . }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- $gateway := .Values.gateway | default dict }}
{{- if $gateway.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "instep.routeHead" (list . $gateway.hostnames) }}
  rules:
    {{- /* Older definitions take eight matches in a rule. */}}
    {{- $exact := include "instep.exactPaths" . | splitList " " }}
    {{- range concat (include "instep.publicPaths" . | splitList " ") $exact | chunk 8 }}
    - matches:
        {{- range . }}
        - path: {type: {{ has . $exact | ternary "Exact" "PathPrefix" }}, value: {{ . }}}
        {{- end }}
      {{- /* None: Envoy's default would cut every answer after 15 s. */}}
      timeouts: {request: 0s}
      backendRefs:
        - {name: {{ include "instep.name" $ }}, port: 8000}
    {{- end }}
{{- with $gateway.grpcHostnames }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
{{ include "instep.routeHead" (list $ .) }}
  rules:
    - backendRefs:
        - {name: {{ include "instep.name" $ }}, port: 50051}
{{- end }}
{{- end }}
