{{- $ingress := .Values.ingress }}
{{- if $ingress.enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "instep.metadata" (list . "") | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecretName }}
  tls:
    - {hosts: [{{ quote $ingress.host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          {{- $exact := include "instep.exactPaths" . | splitList " " }}
          {{- range concat (include "instep.publicPaths" . | splitList " ") $exact }}
          - path: {{ . }}
            {{- /* Some versions of ingress-nginx refuse a dot in the other types. */}}
            pathType: {{ contains "." . | ternary "ImplementationSpecific" (has . $exact | ternary "Exact" "Prefix") }}
            backend:
              service:
                name: {{ include "instep.name" $ }}
                port: {name: http}
          {{- end }}
{{- end }}
