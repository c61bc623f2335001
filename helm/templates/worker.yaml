{{- if not .Values.kuberay.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "instep.metadata" (list . "-worker") | nindent 2 }}
spec:
  replicas: {{ int .Values.worker.replicas }}
  strategy:
    rollingUpdate: {{- toYaml .Values.worker.rollingUpdate | nindent 6 }}
  {{- /* Time for new routers to find a new worker and take over, before an old one drains. */}}
  minReadySeconds: 15
  progressDeadlineSeconds: {{ add .Values.worker.startupTimeout 600 }}
  selector:
    matchLabels: {{- include "instep.roleSelector" (list . "worker") | nindent 6 }}
  template:
    metadata: {{- include "instep.podMetadata" (list . "worker") | nindent 6 }}
    spec:
      {{- include "instep.pod" . | nindent 6 }}
      {{- include "instep.placement" (list . "worker") | nindent 6 }}
      {{- include "instep.noApiAccess" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drainTimeout 30 }}
      containers:
        - name: worker
          {{- include "instep.container" . | nindent 10 }}
          command: [instep, serve]
          args:
            - --role=worker
            {{- include "instep.serveFlags" . | nindent 12 }}
            {{- include "instep.workerFlags" . | nindent 12 }}
            {{- include "instep.lastArguments" . | nindent 12 }}
          env:
            {{- include "instep.rayEnv" . | nindent 12 }}
            {{- include "instep.modelEnv" . | nindent 12 }}
          ports:
            - {name: probe, containerPort: 8081}
          {{- include "instep.probes" (list "/readyz" .Values.worker.startupTimeout) | nindent 10 }}
          resources: {{- include "instep.workerResources" . | nindent 12 }}
          volumeMounts:
            {{- include "instep.scratchMounts" . | nindent 12 }}
            {{- include "instep.modelMounts" . | nindent 12 }}
      volumes:
        {{- include "instep.scratchVolumes" .Values.worker.sharedMemory | nindent 8 }}
        {{- include "instep.modelVolumes" . | nindent 8 }}
{{- end }}
