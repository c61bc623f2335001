{{/*
Takes (list $ role). A pool whose copies of the model span nodes: each is a group of pods. Its
leader only supervises, and the others lend their GPUs to it as `instep node`.
*/}}
{{- define "instep.workerGroups" -}}
{{- $ := first . }}
{{- $pool := include "instep.roleValues" . | fromJson }}
{{- $ranks := include "instep.podRanks" . -}}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {{- include "instep.poolMetadata" . | nindent 2 }}
spec:
  {{- include "instep.poolReplicas" . | nindent 2 }}
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{- toYaml $pool.rollingUpdate | nindent 6 }}
  leaderWorkerTemplate:
    size: {{ add $pool.nodes 1 }}
    {{- /* So the eviction of any pod deletes its leader, which drains. */}}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata: {{- include "instep.podMetadata" . | nindent 8 }}
      spec:
        {{- include "instep.workerPod" . | nindent 8 }}
        terminationGracePeriodSeconds: {{ include "instep.workerGrace" $ }}
        containers:
          - name: worker
            {{- include "instep.container" $ | nindent 12 }}
            securityContext: {{- include "instep.containerSecurity" $ | nindent 14 }}
            command: [instep, serve]
            args:
              - --role={{ last . }}
              - --node-group=$(NODE_GROUP)
              - --placement-timeout={{ int $pool.startupTimeout }}
              {{- include "instep.serveFlags" $ | nindent 14 }}
              {{- include "instep.workerFlags" . | nindent 14 }}
              {{- include "instep.modelArguments" $ | indent 14 }}
            env: {{- include "instep.groupEnv" $ | nindent 14 }}
            ports:
              - {name: probe, containerPort: 8081}
            {{- include "instep.probes" (list "/readyz" $pool.startupTimeout) | nindent 12 }}
            resources: {{- toYaml ($pool.leaderResources | default dict) | nindent 14 }}
            volumeMounts: {{- include "instep.workerMounts" $ | nindent 14 }}
    workerTemplate:
      metadata:
        {{- $metadata := include "instep.podMetadata" . | fromYaml }}
        {{- $_ := set $metadata.labels "app.kubernetes.io/component" (printf "%s-node" (include "instep.component" .)) }}
        {{- toYaml $metadata | nindent 8 }}
      spec:
        {{- include "instep.workerPod" . | nindent 8 }}
        {{- /* It waits for its leader, which may be told to stop a little later. */}}
        terminationGracePeriodSeconds: {{ add (include "instep.workerGrace" $) 15 }}
        containers:
          - name: node
            {{- include "instep.container" $ | nindent 12 }}
            securityContext: {{- include "instep.workerSecurity" . | nindent 14 }}
            command: [instep, node]
            args:
              - --node-group=$(NODE_GROUP)
              - --cpus={{ $ranks }}
              - --gpus={{ $pool.gpu.enabled | ternary $ranks "0" }}
              {{- include "instep.joinFlags" $ | nindent 14 }}
            env: {{- include "instep.groupEnv" $ | nindent 14 }}
            ports:
              - {name: probe, containerPort: 8081}
            {{- include "instep.probes" (list "/readyz" 330) | nindent 12 }}
            resources: {{- include "instep.workerResources" . | nindent 14 }}
            volumeMounts: {{- include "instep.workerMounts" $ | nindent 14 }}
{{- end }}

{{- define "instep.groupEnv" -}}
- name: NODE_GROUP
  valueFrom:
    fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/group-key']"}
{{ include "instep.rayEnv" . }}
{{ include "instep.modelEnv" . }}
{{- end }}
