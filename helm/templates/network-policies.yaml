{{/* The pods that run a Ray node. Whoever reaches one, and has the token, can run code in it. */}}
{{- define "instep.rayPods" -}}
matchLabels: {{- include "instep.selector" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [head, router, worker, prefill]}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "instep.metadata" (list . "-ray") | nindent 2 }}
spec:
  podSelector: {{- include "instep.rayPods" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {{- include "instep.rayPods" . | nindent 12 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "instep.metadata" (list . "-clients") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "instep.roleSelector" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
      {{- with .Values.networkPolicy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels: {{- include "instep.roleSelector" (list $ "test") | nindent 14 }}
      {{- end }}
{{- end }}
