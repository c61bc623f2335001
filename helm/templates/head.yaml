{{- if not .Values.kuberay.enabled }}
{{- /* Not a Deployment: a ReplicaSet replaces a lost pod, but leaves it alone in an upgrade. */}}
apiVersion: apps/v1
kind: ReplicaSet
metadata: {{- include "instep.metadata" (list . "-head") | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "instep.roleSelector" (list . "head") | nindent 6 }}
  template:
    metadata: {{- include "instep.podMetadata" (list . "head") | nindent 6 }}
    spec:
      {{- include "instep.pod" . | nindent 6 }}
      {{- include "instep.placement" (list . "head") | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: head
          {{- include "instep.container" . | nindent 10 }}
          command: [instep, node]
          args:
            - --head
            - --port=6379
            {{- include "instep.nodeFlags" . | nindent 12 }}
          env:
            {{- include "instep.rayEnv" . | nindent 12 }}
            {{- include "instep.secretEnv" (list "INSTEP_RAY_REDIS" .Values.secrets.headRedis) | indent 12 }}
            {{- /* So that releases can share one Redis. */}}
            - name: RAY_external_storage_namespace
              value: {{ printf "%s.%s" .Release.Namespace .Release.Name | quote }}
          ports:
            - {name: ray, containerPort: 6379}
            - {name: probe, containerPort: 8081}
          {{- include "instep.probes" (list "/readyz" 300) | nindent 10 }}
          resources: {{- toYaml .Values.head.resources | nindent 12 }}
          volumeMounts: {{- include "instep.scratchMounts" . | nindent 12 }}
      volumes: {{- include "instep.scratchVolumes" "256Mi" | nindent 8 }}
{{- end }}
