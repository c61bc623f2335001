{{- define "instep.router" -}}
{{- if has (.Variant | default "") (list "" "canary") }}
{{- $secrets := .Values.secrets }}
{{- $kuberay := .Values.kuberay.enabled }}
{{- /* Time for Services to drop a stopping pod, before it turns requests away. */}}
{{- $lag := 5 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "instep.poolMetadata" (list . "router") | nindent 2 }}
spec:
  {{- /* With KubeRay this pod owns the workers, so a second one would double them. */}}
  replicas: {{ $kuberay | ternary 1 (int .Values.router.replicas) }}
  {{- /* All at once: an old router may be left with no worker of its model and version. */}}
  strategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  {{- /* A new router may not be ready until every old worker has been replaced. */}}
  {{- $workers := (.Values.autoscaling).enabled | default false | ternary .Values.worker.maxReplicas .Values.worker.replicas }}
  progressDeadlineSeconds: {{ add (mul (max $workers 1) (add .Values.worker.startupTimeout 15)) 600 }}
  selector:
    matchLabels: {{- include "instep.roleSelector" (list . "router") | nindent 6 }}
  template:
    metadata:
      {{- $metadata := include "instep.podMetadata" (list . "router") | fromYaml }}
      {{- if .Values.extraModels }}
      {{- /* Not in a ConfigMap, which an upgrade would change under the old pods. */}}
      {{- $_ := merge $metadata (dict "annotations" (dict "instep/models" (include "instep.modelsFile" .))) }}
      {{- end }}
      {{- toYaml $metadata | nindent 6 }}
    spec:
      {{- include "instep.pod" . | nindent 6 }}
      {{- include "instep.rolePod" (list . "router") | nindent 6 }}
      {{- include "instep.noApiAccess" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $lag .Values.drainTimeout 30 }}
      containers:
        - name: router
          {{- include "instep.container" . | nindent 10 }}
          securityContext: {{- include "instep.containerSecurity" . | nindent 12 }}
          command: [instep, serve]
          args:
            {{- if $kuberay }}
            - --min-workers={{ int .Values.worker.replicas }}
            - --max-workers={{ int .Values.kuberay.maxWorkers }}
            - --placement-timeout={{ int .Values.worker.startupTimeout }}
            {{- include "instep.workerFlags" (list . "worker") | nindent 12 }}
            {{- else }}
            - --role=router
            - --release={{ include "instep.name" . }}
            {{- end }}
            {{- if .Variant }}
            - --canary-share={{ .Values.canary.share }}
            {{- end }}
            {{- include "instep.serveFlags" . | nindent 12 }}
            - --host=0.0.0.0
            - --http-port=8000
            - --grpc-port=50051
            {{- include "instep.siteFlags" . | indent 12 }}
            {{- if $secrets.apiKeys.name }}
            - --api-key-file=/secrets/api-keys
            {{- end }}
            {{- if $secrets.tls.name }}
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            {{- end }}
            {{- if .Values.extraModels }}
            - --config=/config/models.yaml
            {{- include "instep.extraArgs" . | indent 12 }}
            {{- else }}
            {{- include "instep.prefillFlags" . | indent 12 }}
            {{- range $name, $source := .Values.adapters }}
            {{- include "instep.flags" (dict "lora" (printf "%s=%s" $name $source)) | indent 12 }}
            {{- end }}
            {{- include "instep.modelArguments" . | indent 12 }}
            {{- end }}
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
            {{- if .Values.extraModels }}
            - {name: config, mountPath: /config, readOnly: true}
            {{- end }}
            {{- if $secrets.apiKeys.name }}
            - {name: api-keys, mountPath: /secrets/api-keys, readOnly: true}
            {{- end }}
            {{- if $secrets.tls.name }}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "instep.scratchVolumes" "256Mi" | nindent 8 }}
        {{- include "instep.modelVolumes" . | nindent 8 }}
        {{- if .Values.extraModels }}
        - name: config
          downwardAPI:
            items:
              - {path: models.yaml, fieldRef: {fieldPath: "metadata.annotations['instep/models']"}}
        {{- end }}
        {{- with $secrets.apiKeys.name }}
        - name: api-keys
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $secrets.tls.name }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
{{- end }}
{{- end }}

{{- include "instep.eachVariant" (list . "instep.router") }}
