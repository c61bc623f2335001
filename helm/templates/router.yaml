{{- $secrets := .Values.secrets }}
{{- $kuberay := .Values.kuberay.enabled }}
{{- /* Time for Services to drop a stopping pod, before it turns requests away. */}}
{{- $lag := 5 }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "instep.metadata" (list . "-router") | nindent 2 }}
spec:
  {{- /* With KubeRay this pod owns the workers, so a second one would double them. */}}
  replicas: {{ $kuberay | ternary 1 (int .Values.router.replicas) }}
  {{- /* All at once: an old router may be left with no worker of its model and version. */}}
  strategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  {{- /* A router is not ready until a worker has loaded. */}}
  progressDeadlineSeconds: {{ add .Values.worker.startupTimeout 600 }}
  selector:
    matchLabels: {{- include "instep.roleSelector" (list . "router") | nindent 6 }}
  template:
    metadata: {{- include "instep.podMetadata" (list . "router") | nindent 6 }}
    spec:
      {{- include "instep.pod" . | nindent 6 }}
      {{- include "instep.placement" (list . "router") | nindent 6 }}
      {{- include "instep.noApiAccess" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $lag .Values.drainTimeout 30 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "instep.roleSelector" (list . "router") | nindent 14 }}
      containers:
        - name: router
          {{- include "instep.container" . | nindent 10 }}
          command: [instep, serve]
          args:
            {{- if $kuberay }}
            - --min-workers={{ int .Values.worker.replicas }}
            - --max-workers={{ int .Values.kuberay.maxWorkers }}
            - --placement-timeout={{ int .Values.worker.startupTimeout }}
            {{- include "instep.workerFlags" (list . "worker") | nindent 12 }}
            {{- else }}
            - --role=router
            {{- end }}
            {{- include "instep.serveFlags" . | nindent 12 }}
            - --host=0.0.0.0
            - --http-port=8000
            - --grpc-port=50051
            {{- include "instep.prefillFlags" . | indent 12 }}
            {{- include "instep.siteFlags" . | indent 12 }}
            {{- if $secrets.apiKeys.name }}
            - --api-key-file=/secrets/api-keys
            {{- end }}
            {{- if $secrets.tls.name }}
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            {{- end }}
            {{- include "instep.lastArguments" . | nindent 12 }}
          env:
            {{- include "instep.rayEnv" . | nindent 12 }}
            {{- include "instep.routerEnv" . | indent 12 }}
            {{- include "instep.modelEnv" . | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
            - {name: probe, containerPort: 8081}
          {{- include "instep.probes" (list "/livez" 300) | nindent 10 }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ $lag }}}
          resources: {{- toYaml .Values.router.resources | nindent 12 }}
          volumeMounts:
            {{- include "instep.scratchMounts" . | nindent 12 }}
            {{- include "instep.modelMounts" . | nindent 12 }}
            {{- if $secrets.apiKeys.name }}
            - {name: api-keys, mountPath: /secrets/api-keys, readOnly: true}
            {{- end }}
            {{- if $secrets.tls.name }}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "instep.scratchVolumes" "256Mi" | nindent 8 }}
        {{- include "instep.modelVolumes" . | nindent 8 }}
        {{- with $secrets.apiKeys.name }}
        - name: api-keys
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $secrets.tls.name }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
