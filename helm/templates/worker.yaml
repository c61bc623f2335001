{{- if not .Values.kuberay.enabled }}
{{- range $role := include "instep.pools" . | splitList " " }}
{{- $pool := include "instep.roleValues" (list $ $role) | fromJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "instep.metadata" (list $ (printf "-%s" $role)) | nindent 2 }}
spec:
  replicas: {{ int $pool.replicas }}
  strategy:
    rollingUpdate: {{- toYaml $pool.rollingUpdate | nindent 6 }}
  {{- /* Time for new routers to find a new worker and take over, before an old one drains. */}}
  minReadySeconds: 15
  progressDeadlineSeconds: {{ add $pool.startupTimeout 600 }}
  selector:
    matchLabels: {{- include "instep.roleSelector" (list $ $role) | nindent 6 }}
  template:
    metadata: {{- include "instep.podMetadata" (list $ $role) | nindent 6 }}
    spec:
      {{- include "instep.pod" $ | nindent 6 }}
      {{- include "instep.placement" (list $ $role) | nindent 6 }}
      {{- include "instep.noApiAccess" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $.Values.drainTimeout 30 }}
      containers:
        - name: worker
          {{- include "instep.container" $ | nindent 10 }}
          command: [instep, serve]
          args:
            - --role={{ $role }}
            {{- include "instep.serveFlags" $ | nindent 12 }}
            {{- include "instep.workerFlags" (list $ $role) | nindent 12 }}
            {{- include "instep.lastArguments" $ | nindent 12 }}
          env:
            {{- include "instep.rayEnv" $ | nindent 12 }}
            {{- include "instep.modelEnv" $ | nindent 12 }}
          ports:
            - {name: probe, containerPort: 8081}
          {{- include "instep.probes" (list "/readyz" $pool.startupTimeout) | nindent 10 }}
          resources: {{- include "instep.workerResources" (list $ $role) | nindent 12 }}
          volumeMounts: {{- include "instep.workerMounts" $ | nindent 12 }}
      volumes: {{- include "instep.workerVolumes" (list $ $role) | nindent 8 }}
{{- end }}
{{- end }}
