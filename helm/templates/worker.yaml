{{/* Takes (list $ role). One copy of the model to a pod. */}}
{{- define "instep.workerDeployment" -}}
{{- $ := first . }}
{{- $pool := include "instep.roleValues" . | fromJson -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "instep.poolMetadata" . | nindent 2 }}
spec:
  {{- include "instep.poolReplicas" . | nindent 2 }}
  strategy:
    rollingUpdate: {{- toYaml $pool.rollingUpdate | nindent 6 }}
  {{- /* Time for new routers to find a new worker and take over, before an old one drains. */}}
  minReadySeconds: 15
  progressDeadlineSeconds: {{ add $pool.startupTimeout 600 }}
  selector:
    matchLabels: {{- include "instep.roleSelector" . | nindent 6 }}
  template:
    metadata: {{- include "instep.podMetadata" . | nindent 6 }}
    spec:
      {{- include "instep.workerPod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "instep.workerGrace" $ }}
      containers:
        - name: worker
          {{- include "instep.container" $ | nindent 10 }}
          securityContext: {{- include "instep.workerSecurity" . | nindent 12 }}
          command: [instep, serve]
          args:
            - --role={{ last . }}
            {{- include "instep.serveFlags" $ | nindent 12 }}
            {{- include "instep.workerFlags" . | nindent 12 }}
            {{- include "instep.modelArguments" $ | indent 12 }}
          env:
            {{- include "instep.rayEnv" $ | nindent 12 }}
            {{- include "instep.modelEnv" $ | nindent 12 }}
          ports:
            - {name: probe, containerPort: 8081}
          {{- include "instep.probes" (list "/readyz" $pool.startupTimeout) | nindent 10 }}
          resources: {{- include "instep.workerResources" . | nindent 12 }}
          volumeMounts: {{- include "instep.workerMounts" $ | nindent 12 }}
{{- end }}

{{- define "instep.workload" -}}
---
{{- if gt (include "instep.nodes" . | int) 1 }}
{{ include "instep.workerGroups" . }}
{{- else }}
{{ include "instep.workerDeployment" . }}
{{- end }}
{{- end }}

{{- if not .Values.kuberay.enabled }}
{{- include "instep.eachPool" (list . "instep.workload") }}
{{- end }}
