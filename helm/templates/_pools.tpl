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

{{/* Takes (list $ role). */}}
{{- define "instep.workerResources" -}}
{{- $pool := include "instep.roleValues" . | fromJson }}
{{- $resources := $pool.resources | default dict }}
{{- if $pool.gpu.enabled }}
{{- $gpus := dict $pool.gpu.resource (include "instep.ranks" . | int) }}
{{- $resources = mergeOverwrite $resources (dict "limits" $gpus) }}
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
