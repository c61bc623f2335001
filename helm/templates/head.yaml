{{- if not .Values.kuberay.enabled }}
{{- /* Not a Deployment: a ReplicaSet replaces a lost pod, but leaves it alone in an upgrade. */}}
{{- /* Its name changes as it takes up the chart's Valkey or leaves it, which does replace the pod. */}}
{{- $suffix := "-head" }}
{{- if hasKey (include "instep.valkeyServers" . | fromJson) "head" }}
{{- $suffix = "-head-valkey" }}
{{- /* So it does with the Secret, or the pod would be left with a password that Valkey refuses. */}}
{{- with $secret := .Values.secrets.valkey }}
{{- if .name }}{{ $suffix = printf "%s-%s" $suffix (toJson $secret | sha256sum | trunc 4) }}{{ end }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: ReplicaSet
metadata: {{- include "instep.metadata" (list . $suffix) | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "instep.roleSelector" (list . "head") | nindent 6 }}
  template:
    metadata: {{- include "instep.podMetadata" (list . "head") | nindent 6 }}
    spec:
      {{- include "instep.pod" . | nindent 6 }}
      {{- include "instep.rolePod" (list . "head") | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: head
          {{- include "instep.container" . | nindent 10 }}
          securityContext: {{- include "instep.containerSecurity" . | nindent 12 }}
          command: [instep, node]
          args:
            - --head
            - --port=6379
            - --join-timeout=240
            {{- include "instep.nodeFlags" . | nindent 12 }}
          env:
            {{- include "instep.rayEnv" . | nindent 12 }}
            {{- include "instep.redisEnv" (list . "INSTEP_RAY_REDIS" "head" .Values.secrets.headRedis) | indent 12 }}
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
