{{/* The checks of checks.yaml that each model's values must pass. */}}
{{- define "instep.checkModel" -}}
{{- $worker := .Values.worker }}
{{- $prefill := .Values.prefill | default dict }}
{{- $in := "" }}
{{- with .Variant }}{{ $in = eq . "canary" | ternary "In canary: " (printf "In extraModels.%s: " .) }}{{ end }}

{{- if not (trim .Values.model.name) }}
{{- fail (print $in "model.name is empty; expected a name on the hub, or a path in a volume.") }}
{{- end }}

{{- if and .Values.model.revision (hasPrefix "/" .Values.model.name) }}
{{- fail (print $in "model.revision is set, but model.name is a path, which has none. Leave it out.") }}
{{- end }}

{{- if and $worker.gpu.layers (not $worker.gpu.enabled) }}
{{- fail (print $in "worker.gpu.layers is set, but worker.gpu.enabled is false. Leave it out.") }}
{{- end }}

{{- if and .Values.draft.tokens (not .Values.draft.source) }}
{{- fail (print $in "draft.tokens is set, but there is no drafter. Set draft.source too.") }}
{{- end }}

{{- range $role, $pool := dict "worker" $worker "prefill" $prefill }}
{{- range $kind := list "requests" "limits" }}
{{- if hasKey (get ($pool.resources | default dict) $kind | default dict) $worker.gpu.resource }}
{{- fail (print $in (printf "%s.resources.%s names %s. Leave it out: a pod gets %s.tensorParallel x %s.pipelineParallel GPUs if worker.gpu.enabled is true." $role $kind $worker.gpu.resource $role $role)) }}
{{- end }}
{{- end }}
{{- if and $worker.gpu.layers (gt (include "instep.ranks" (list $ $role) | int) 1) }}
{{- fail (print $in (printf "worker.gpu.layers splits a model between the CPU and one GPU, so %s.tensorParallel and %s.pipelineParallel must be 1." $role $role)) }}
{{- end }}
{{- if and $pool.sharedMemory (lt (include "instep.amount" $pool.sharedMemory | float64) (include "instep.amount" "256Mi" | float64)) }}
{{- fail (print $in (printf "%s.sharedMemory is %v; expected at least 256Mi, for Ray's object store." $role $pool.sharedMemory)) }}
{{- end }}
{{- end }}

{{- range $role := list "head" "router" "worker" "prefill" "valkey" }}
{{- $own := get $.Values $role | default dict }}
{{- $resources := $own.resources | default dict }}
{{- range $kind, $amounts := $resources }}
{{- $bytes := include "instep.amount" ($amounts.memory | default 0) | float64 }}
{{- if and (gt $bytes 0.0) (lt $bytes 1e6) }}
{{- fail (print $in (printf "%s.resources.%s.memory is %v, less than a megabyte. Write it with Mi or Gi." $role $kind $amounts.memory)) }}
{{- end }}
{{- end }}
{{- range $resource, $limit := $resources.limits }}
{{- $request := get ($resources.requests | default dict) $resource }}
{{- if and $request $limit (gt (include "instep.amount" $request | float64) (include "instep.amount" $limit | float64)) }}
{{- fail (print $in (printf "%s.resources.requests.%s is %v, more than its limit of %v. Lower the request too." $role $resource $request $limit)) }}
{{- end }}
{{- end }}
{{- range $label := list "name" "instance" "component" }}
{{- if hasKey ($own.podLabels | default dict) (print "app.kubernetes.io/" $label) }}
{{- fail (print $in (printf "%s.podLabels has app.kubernetes.io/%s, by which the chart selects its pods. Leave it out." $role $label)) }}
{{- end }}
{{- end }}
{{- $names := list "head" "router" "worker" "node" "contexts" }}
{{- range concat ($own.initContainers | default list) ($own.sidecars | default list) }}
{{- if has .name $names }}
{{- fail (print $in (printf "%s.initContainers or %s.sidecars has a container named %s, which is taken. Rename it." $role $role .name)) }}
{{- end }}
{{- $names = append $names .name }}
{{- end }}
{{- end }}

{{- $hostMemory := (.Values.kvCache).hostMemory }}
{{- range $role, $pool := dict "worker" $worker "prefill" $prefill }}
{{- $limit := (($pool.resources).limits).memory }}
{{- if and $hostMemory $limit (ge (include "instep.amount" $hostMemory | float64) (include "instep.amount" $limit | float64)) }}
{{- fail (print $in (printf "kvCache.hostMemory is %v, which leaves nothing of %s.resources.limits.memory, %v. Lower the one or raise the other." $hostMemory $role $limit)) }}
{{- end }}
{{- end }}

{{- if not (or $worker.rollingUpdate.maxSurge $worker.rollingUpdate.maxUnavailable) }}
{{- fail (print $in "worker.rollingUpdate.maxSurge and maxUnavailable are both 0, so no upgrade could start. Set one of them to 1.") }}
{{- end }}

{{- range $role := include "instep.pools" . | splitList " " }}
{{- $pool := include "instep.roleValues" (list $ $role) | fromJson }}
{{- $nodes := include "instep.nodes" (list $ $role) | int }}
{{- if mod $pool.pipelineParallel $nodes }}
{{- fail (print $in (printf "%s.pipelineParallel is %v; expected a multiple of %s.nodes, which is %d. Each node holds whole stages." $role $pool.pipelineParallel $role $nodes)) }}
{{- end }}
{{- if and (gt $nodes 1) $.Values.kuberay.enabled }}
{{- fail (print $in "worker.nodes is more than 1, but with kuberay.enabled a pod holds a whole copy of the model. Use autoscaling.enabled instead.") }}
{{- end }}
{{- if and ($.Values.autoscaling).enabled (or (lt (int $pool.replicas) 1) (gt (int $pool.replicas) (int $pool.maxReplicas))) }}
{{- fail (print $in (printf "%s.replicas is %v; with autoscaling.enabled, expected 1 to %s.maxReplicas, which is %d." $role $pool.replicas $role (int $pool.maxReplicas))) }}
{{- end }}
{{- $rdma := $pool.rdma | default dict }}
{{- range $kind, $amounts := $pool.resources }}
{{- if and $rdma.resource (hasKey $amounts $rdma.resource) }}
{{- fail (print $in (printf "%s.resources.%s names %s, as does %s.rdma.resource. Leave out the first." $role $kind $rdma.resource $role)) }}
{{- end }}
{{- end }}
{{- if and $rdma.ipcLock (ne (toString $.Values.podSecurityContext.runAsUser) "0") }}
{{- fail (print $in (printf "%s.rdma.ipcLock is true, but only root gets a container's capabilities. Set podSecurityContext.runAsUser to 0, or lift the runtime's memlock limit instead." $role)) }}
{{- end }}
{{- end }}

{{- $free := regexFindAll "--[a-z0-9-]+" (.Files.Get "extra-flags.txt") -1 }}
{{- range .Values.extraArgs }}
{{- $flag := splitList "=" (toString .) | first }}
{{- if not (has $flag $free) }}
{{- fail (print $in (printf "extraArgs has %s, which is unknown or set from the chart's own values. Expected one of %s." $flag (join ", " $free))) }}
{{- end }}
{{- if and (eq $flag "--context-memory") (hasKey (include "instep.valkeyServers" $ | fromJson) "contexts") }}
{{- fail (print $in "extraArgs has --context-memory, but with valkey.enabled contexts are in Valkey. Set valkey.contextMemory instead.") }}
{{- end }}
{{- end }}
{{- end }}
