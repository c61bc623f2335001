{{/* The prefill pool's size. Values reused from an older release lack the table. */}}
{{- define "instep.prefillReplicas" -}}
{{ (.Values.prefill).replicas | default 0 | int }}
{{- end }}

{{/* The roles whose pods hold the model, with spaces between. KubeRay has one group for both. */}}
{{- define "instep.pools" -}}
worker{{ if and (include "instep.prefillReplicas" . | int) (not .Values.kuberay.enabled) }} prefill{{ end }}
{{- end }}

{{/* Takes (list $ role), and gives its values as JSON. What prefill leaves empty is as for worker. */}}
{{- define "instep.roleValues" -}}
{{- $values := (first .).Values }}
{{- $own := get $values (last .) }}
{{- if eq (last .) "prefill" }}
{{- $own = deepCopy $values.worker }}
{{- range $key, $value := $values.prefill }}
{{- if $value }}{{ $_ := set $own $key $value }}{{ end }}
{{- end }}
{{- end }}
{{- toJson $own }}
{{- end }}

{{/* Takes (list $ role). */}}
{{- define "instep.ranks" -}}
{{- $pool := include "instep.roleValues" . | fromJson }}
{{- mul $pool.tensorParallel $pool.pipelineParallel }}
{{- end }}

{{/* Takes (list $ role): how many nodes one copy of the model spans. */}}
{{- define "instep.nodes" -}}
{{ (include "instep.roleValues" . | fromJson).nodes | default 1 | int }}
{{- end }}

{{/* Takes (list $ role). */}}
{{- define "instep.podRanks" -}}
{{ div (include "instep.ranks" .) (include "instep.nodes" .) }}
{{- end }}

{{/* Takes (list $ role). */}}
{{- define "instep.poolKind" -}}
{{- $spans := gt (include "instep.nodes" . | int) 1 -}}
apiVersion: {{ $spans | ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" }}
kind: {{ $spans | ternary "LeaderWorkerSet" "Deployment" }}
{{- end }}

{{/*
Takes (list $ role). With autoscaling the number is KEDA's. But a field that Helm has set and then
leaves out falls back to 1, so while it may be Helm's, it is set to what it is.
*/}}
{{- define "instep.poolReplicas" -}}
{{- $ := first . }}
{{- if not ($.Values.autoscaling).enabled -}}
replicas: {{ int (include "instep.roleValues" . | fromJson).replicas }}
{{- else }}
{{- $kind := include "instep.poolKind" . | fromYaml }}
{{- $live := lookup $kind.apiVersion $kind.kind $.Release.Namespace (include "instep.poolName" .) }}
{{- $ours := not (empty $live) }}
{{- range ($live.metadata).managedFields }}
{{- if and (eq .manager "helm") (eq .operation "Apply") }}
{{- $ours = hasKey (dig "f:spec" dict .fieldsV1) "f:replicas" }}
{{- end }}
{{- end }}
{{- if $ours -}}
replicas: {{ int $live.spec.replicas }}
{{- end }}
{{- end }}
{{- end }}

{{/* Seconds for a worker to drain, hand its pages over, and write its cache to disk. */}}
{{- define "instep.workerGrace" -}}
{{ add .Values.drainTimeout 30 (((.Values.kvCache).disk).volume | empty | ternary 0 15) }}
{{- end }}

{{/* Takes (list $ role): a worker pod's spec, but for its containers. */}}
{{- define "instep.workerPod" -}}
{{ include "instep.pod" (first .) }}
{{ include "instep.rolePod" . }}
{{ include "instep.noApiAccess" (first .) }}
volumes: {{- include "instep.workerVolumes" . | nindent 2 }}
{{- end }}

{{/* Takes (list $ role). */}}
{{- define "instep.workerSecurity" -}}
{{- $security := include "instep.containerSecurity" . | fromYaml }}
{{- if ((include "instep.roleValues" . | fromJson).rdma).ipcLock }}
{{- $_ := set $security.capabilities "add" (list "IPC_LOCK") }}
{{- end }}
{{- toYaml $security }}
{{- end }}

{{/* Takes (list $ role). */}}
{{- define "instep.workerResources" -}}
{{- $pool := include "instep.roleValues" . | fromJson }}
{{- $resources := $pool.resources | default dict }}
{{- if $pool.gpu.enabled }}
{{- $gpus := dict $pool.gpu.resource (include "instep.podRanks" . | int) }}
{{- $resources = mergeOverwrite $resources (dict "limits" $gpus) }}
{{- end }}
{{- with ($pool.rdma).resource }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict . ($pool.rdma.count | default 1))) }}
{{- end }}
{{- toYaml $resources }}
{{- end }}

{{/* Takes (list $ role). */}}
{{- define "instep.workerVolumes" -}}
{{- $ := first . -}}
{{ include "instep.scratchVolumes" (include "instep.roleValues" . | fromJson).sharedMemory }}
{{ include "instep.modelVolumes" $ }}
{{- with (($.Values.kvCache).disk).volume }}
- name: kv-cache
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "instep.workerMounts" -}}
{{ include "instep.scratchMounts" . }}
{{ include "instep.modelMounts" . }}
{{- if ((.Values.kvCache).disk).volume }}
- {name: kv-cache, mountPath: /kv-cache}
{{- end }}
{{- end }}
