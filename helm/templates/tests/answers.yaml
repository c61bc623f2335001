{{- $secrets := .Values.secrets }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "instep.metadata" (list . "-test") | nindent 2 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "instep.pod" . | nindent 2 }}
  {{- include "instep.placement" (list . "head") | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "instep.container" . | nindent 6 }}
      securityContext: {{- include "instep.containerSecurity" . | nindent 8 }}
      command: [python, -c]
      args:
        - {{ include "instep.literal" (.Files.Get "smoke_test.py") }}
      env:
        - name: URL
          value: {{ include "instep.scheme" . }}://{{ include "instep.name" . }}:8000
        {{- if $secrets.apiKeys.name }}
        - {name: API_KEYS, value: /secrets/api-keys}
        {{- end }}
        {{- if $secrets.tls.name }}
        - {name: CERTIFICATE, value: /secrets/tls/tls.crt}
        {{- end }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {cpu: 500m, memory: 128Mi}
      volumeMounts:
        {{- if $secrets.apiKeys.name }}
        - {name: api-keys, mountPath: /secrets/api-keys, readOnly: true}
        {{- end }}
        {{- if $secrets.tls.name }}
        - {name: tls, mountPath: /secrets/tls, readOnly: true}
        {{- end }}
  volumes:
    {{- with $secrets.apiKeys.name }}
    - name: api-keys
      secret: {secretName: {{ quote . }}}
    {{- end }}
    {{- with $secrets.tls.name }}
    - name: tls
      secret:
        secretName: {{ quote . }}
        items: [{key: tls.crt, path: tls.crt}]
    {{- end }}
