apiVersion: v1
kind: Service
metadata:
  {{- include "instep.metadata" (list . "") | nindent 2 }}
    {{- /* The ServiceMonitor picks Services by it, so that nothing counts twice. */}}
    app.kubernetes.io/component: router
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "instep.roleSelector" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: {{ include "instep.scheme" . }}}
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: {{ .Values.secrets.tls.name | empty | ternary "kubernetes.io/h2c" "https" }}
{{- if (.Values.canary).replicas }}
---
{{- /* For Prometheus, where it is a job of its own. Clients reach the canary through the routers. */}}
apiVersion: v1
kind: Service
metadata:
  {{- include "instep.metadata" (list . "-canary") | nindent 2 }}
    app.kubernetes.io/component: router
spec:
  selector: {{- include "instep.roleSelector" (list . "canary-router") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: {{ include "instep.scheme" . }}}
{{- end }}
---
{{- /* A gRPC channel is one connection; it spreads its calls only if it sees every router. */}}
apiVersion: v1
kind: Service
metadata: {{- include "instep.metadata" (list . "-grpc") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "instep.roleSelector" (list . "router") | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
{{- /* Not headless: its address must outlast the pod behind it. */}}
apiVersion: v1
kind: Service
metadata: {{- include "instep.metadata" (list . "-head") | nindent 2 }}
spec:
  selector: {{- include "instep.roleSelector" (list . "head") | nindent 4 }}
  ports:
    - {name: ray, port: 6379, targetPort: ray}
