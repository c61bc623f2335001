{{/* Takes (list $ role). */}}
{{- define "instep.poolComponents" -}}
{{ include "instep.component" . }} {{ include "instep.component" . }}-node
{{- end }}

{{/* The pods that run a Ray node. Whoever reaches one, and has the token, can run code in it. */}}
{{- define "instep.rayPods" -}}
{{- /* Those that are off are listed too, since their pods may still be draining. */}}
{{- $always := "head router worker worker-node prefill prefill-node canary-router canary-worker canary-worker-node" }}
{{- $pools := include "instep.eachPool" (list . "instep.poolComponents") }}
{{- include "instep.componentsSelector" (prepend (regexFindAll "\\S+" (print $always $pools) -1 | uniq) .) }}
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
  podSelector: {{- include "instep.componentsSelector" (list . "router" "canary-router") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
      {{- with .Values.networkPolicy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels: {{- include "instep.roleSelector" (list $ "test") | nindent 14 }}
      {{- end }}
{{- with include "instep.valkeyServers" . | fromJson }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "instep.metadata" (list $ "-valkey") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "instep.roleSelector" (list $ "valkey") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $server, $port := . }}
    {{- $callers := eq $server "head" | ternary (list $ "head") (list $ "router" "canary-router") }}
    - ports: [{port: {{ $port }}}]
      from:
        - podSelector: {{- include "instep.componentsSelector" $callers | nindent 12 }}
    {{- end }}
{{- end }}
{{- end }}
