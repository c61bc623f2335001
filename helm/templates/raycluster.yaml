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

{{- define "instep.rayClusterSpec" -}}
{{- $ranks := include "instep.ranks" (list . "worker") -}}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  idleTimeoutSeconds: {{ int .Values.kuberay.idleTimeout }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  securityContext: {{- include "instep.containerSecurity" . | nindent 4 }}
  env: {{- include "instep.rayEnv" . | nindent 4 }}
  volumeMounts:
    - {name: tmp, mountPath: /tmp}
{{- with .Values.kuberay.gcsFaultToleranceOptions }}
gcsFaultToleranceOptions: {{- toYaml . | nindent 2 }}
{{- end }}
headGroupSpec:
  rayStartParams:
    {{- include "instep.rayStartParams" "256Mi" | nindent 4 }}
    include-dashboard: "false"
    num-cpus: "0"
    num-gpus: "0"
  template:
    metadata: {{- include "instep.podMetadata" (list . "head") | nindent 6 }}
    spec:
      {{- include "instep.pod" . | nindent 6 }}
      {{- include "instep.rolePod" (list . "head") | nindent 6 }}
      containers:
        - name: head
          {{- include "instep.container" . | nindent 10 }}
          securityContext: {{- include "instep.containerSecurity" . | nindent 12 }}
          env:
            {{- include "instep.rayEnv" . | nindent 12 }}
            {{- include "instep.raySettings" . | nindent 12 }}
          ports:
            - {name: ray, containerPort: 6379}
          {{- include "instep.rayProbes" 6379 | nindent 10 }}
          resources: {{- toYaml .Values.head.resources | nindent 12 }}
          volumeMounts: {{- include "instep.scratchMounts" . | nindent 12 }}
      volumes: {{- include "instep.scratchVolumes" "256Mi" | nindent 8 }}
workerGroupSpecs:
  - groupName: worker
    {{- /* The router pod bounds the demand, so that changing its bounds changes nothing here. */}}
    minReplicas: 0
    maxReplicas: 1024
    rayStartParams:
      {{- include "instep.rayStartParams" .Values.worker.sharedMemory | nindent 6 }}
      {{- /* A rank takes one of each, so a pod holds exactly one copy of the model. */}}
      num-cpus: {{ quote $ranks }}
      num-gpus: {{ .Values.worker.gpu.enabled | ternary $ranks "0" | quote }}
    template:
      metadata: {{- include "instep.podMetadata" (list . "worker") | nindent 8 }}
      spec:
        {{- include "instep.workerPod" (list . "worker") | nindent 8 }}
        containers:
          - name: worker
            {{- include "instep.container" . | nindent 12 }}
            securityContext: {{- include "instep.workerSecurity" (list . "worker") | nindent 14 }}
            env:
              {{- include "instep.rayEnv" . | nindent 14 }}
              {{- include "instep.raySettings" . | nindent 14 }}
              {{- include "instep.modelEnv" . | nindent 14 }}
            {{- include "instep.rayProbes" 6380 | nindent 12 }}
            resources: {{- include "instep.workerResources" (list . "worker") | nindent 14 }}
            volumeMounts: {{- include "instep.workerMounts" . | nindent 14 }}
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

{{- /*
Ray's autoscaler writes the number of pods into workerGroupSpecs, and so owns that whole list. Helm
may not change it, so it repeats what is there. Other pods make another RayCluster, of the same size.
*/}}
{{- if .Values.kuberay.enabled }}
{{- $spec := include "instep.rayClusterSpec" . | fromYaml }}
{{- $suffix := toJson $spec | sha256sum | trunc 6 | printf "-%s" }}
{{- $name := print (include "instep.name" .) $suffix }}
{{- $group := first $spec.workerGroupSpecs }}
{{- range (lookup "ray.io/v1" "RayCluster" .Release.Namespace "").items }}
{{- if eq .metadata.name $name }}
{{- $_ := set $spec "workerGroupSpecs" .spec.workerGroupSpecs }}
{{- else if eq (dig "annotations" "meta.helm.sh/release-name" "" .metadata) $.Release.Name }}
{{- $_ := set $group "replicas" ((first .spec.workerGroupSpecs).replicas | default 0) }}
{{- end }}
{{- end }}
apiVersion: ray.io/v1
kind: RayCluster
metadata: {{- include "instep.metadata" (list . $suffix) | nindent 2 }}
spec: {{- toYaml $spec | nindent 2 }}
{{- end }}
