{{/* Takes a port. The operator's own probes ask Ray's dashboard, which the image leaves out. */}}
{{- define "instep.rayProbes" -}}
startupProbe:
  tcpSocket: {port: {{ . }}}
  periodSeconds: 2
  failureThreshold: 150
readinessProbe:
  tcpSocket: {port: {{ . }}}
livenessProbe:
  tcpSocket: {port: {{ . }}}
  failureThreshold: 6
{{- end }}

{{/* Takes the size of /dev/shm. Ray would reserve 30% of the pod's memory, more than that holds. */}}
{{- define "instep.rayStartParams" -}}
{{- $quarter := div (include "instep.amount" . | float64 | int64) 4 -}}
object-store-memory: {{ max 134217728 $quarter | min 1073741824 | quote }}
node-manager-port: "6380"
{{- end }}

{{- if .Values.kuberay.enabled }}
{{- $ranks := include "instep.ranks" (list . "worker") }}
{{- $prefill := include "instep.prefillReplicas" . }}
apiVersion: ray.io/v1
kind: RayCluster
metadata: {{- include "instep.metadata" (list . "") | nindent 2 }}
spec:
  {{- /* Otherwise the pods would keep an old image for ever. */}}
  upgradeStrategy: {type: Recreate}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: {{ int .Values.kuberay.idleTimeout }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    securityContext: {{- include "instep.containerSecurity" . | nindent 6 }}
    env: {{- include "instep.rayEnv" . | nindent 6 }}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
  {{- with .Values.kuberay.gcsFaultToleranceOptions }}
  gcsFaultToleranceOptions: {{- toYaml . | nindent 4 }}
  {{- end }}
  headGroupSpec:
    rayStartParams:
      {{- include "instep.rayStartParams" "256Mi" | nindent 6 }}
      include-dashboard: "false"
      num-cpus: "0"
      num-gpus: "0"
    template:
      metadata: {{- include "instep.podMetadata" (list . "head") | nindent 8 }}
      spec:
        {{- include "instep.pod" . | nindent 8 }}
        {{- include "instep.placement" (list . "head") | nindent 8 }}
        containers:
          - name: head
            {{- include "instep.container" . | nindent 12 }}
            env:
              {{- include "instep.rayEnv" . | nindent 14 }}
              {{- include "instep.raySettings" . | nindent 14 }}
            ports:
              - {name: ray, containerPort: 6379}
            {{- include "instep.rayProbes" 6379 | nindent 12 }}
            resources: {{- toYaml .Values.head.resources | nindent 14 }}
            volumeMounts: {{- include "instep.scratchMounts" . | nindent 14 }}
        volumes: {{- include "instep.scratchVolumes" "256Mi" | nindent 10 }}
  workerGroupSpecs:
    - groupName: worker
      minReplicas: {{ add .Values.worker.replicas $prefill }}
      {{- /* Twice over: in an upgrade, the new router pod starts its workers beside the old. */}}
      maxReplicas: {{ mul (add .Values.kuberay.maxWorkers $prefill) 2 }}
      rayStartParams:
        {{- include "instep.rayStartParams" .Values.worker.sharedMemory | nindent 8 }}
        {{- /* A rank takes one of each, so a pod holds exactly one copy of the model. */}}
        num-cpus: {{ quote $ranks }}
        num-gpus: {{ .Values.worker.gpu.enabled | ternary $ranks "0" | quote }}
      template:
        metadata: {{- include "instep.podMetadata" (list . "worker") | nindent 10 }}
        spec:
          {{- include "instep.pod" . | nindent 10 }}
          {{- include "instep.placement" (list . "worker") | nindent 10 }}
          {{- include "instep.noApiAccess" . | nindent 10 }}
          containers:
            - name: worker
              {{- include "instep.container" . | nindent 14 }}
              env:
                {{- include "instep.rayEnv" . | nindent 16 }}
                {{- include "instep.raySettings" . | nindent 16 }}
                {{- include "instep.modelEnv" . | nindent 16 }}
              {{- include "instep.rayProbes" 6380 | nindent 14 }}
              resources: {{- include "instep.workerResources" (list . "worker") | nindent 16 }}
              volumeMounts: {{- include "instep.workerMounts" . | nindent 16 }}
          volumes: {{- include "instep.workerVolumes" (list . "worker") | nindent 12 }}
{{- end }}

{{/* As on instep's own nodes: workers run at full priority, and may fill memory with cache. */}}
{{- define "instep.raySettings" -}}
- {name: RAY_worker_niceness, value: "0"}
- {name: RAY_memory_monitor_refresh_ms, value: "0"}
{{- /* Pages on their way between workers must not be written to disk. */}}
- {name: RAY_automatic_object_spilling_enabled, value: "0"}
{{- /* Or Ray would drop the calls of a process that is only paused. */}}
- {name: RAY_grpc_keepalive_timeout_ms, value: "2147483647"}
{{- end }}
