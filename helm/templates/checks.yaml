{{/* What values.schema.json cannot say: values that are needed, or that exclude each other. */}}
{{- $worker := .Values.worker }}
{{- $prefill := .Values.prefill | default dict }}

{{- if not .Values.image.repository }}
{{- fail "image.repository is empty; expected the name of an image that you built from the project's Dockerfile." }}
{{- end }}

{{- if not (trim .Values.model.name) }}
{{- fail "model.name is empty; expected a name on the hub, or a path in a volume." }}
{{- end }}

{{- if and .Values.model.revision (hasPrefix "/" .Values.model.name) }}
{{- fail "model.revision is set, but model.name is a path, which has none. Leave it out." }}
{{- end }}

{{- if and $worker.gpu.layers (not $worker.gpu.enabled) }}
{{- fail "worker.gpu.layers is set, but worker.gpu.enabled is false. Leave it out." }}
{{- end }}

{{- if and .Values.draft.tokens (not .Values.draft.source) }}
{{- fail "draft.tokens is set, but there is no drafter. Set draft.source too." }}
{{- end }}

{{- range $role, $pool := dict "worker" $worker "prefill" $prefill }}
{{- range $kind := list "requests" "limits" }}
{{- if hasKey (get ($pool.resources | default dict) $kind | default dict) $worker.gpu.resource }}
{{- fail (printf "%s.resources.%s names %s. Leave it out: a pod gets %s.tensorParallel x %s.pipelineParallel GPUs if worker.gpu.enabled is true." $role $kind $worker.gpu.resource $role $role) }}
{{- end }}
{{- end }}
{{- if and $worker.gpu.layers (gt (include "instep.ranks" (list $ $role) | int) 1) }}
{{- fail (printf "worker.gpu.layers splits a model between the CPU and one GPU, so %s.tensorParallel and %s.pipelineParallel must be 1." $role $role) }}
{{- end }}
{{- if and $pool.sharedMemory (lt (include "instep.amount" $pool.sharedMemory | float64) (include "instep.amount" "256Mi" | float64)) }}
{{- fail (printf "%s.sharedMemory is %v; expected at least 256Mi, for Ray's object store." $role $pool.sharedMemory) }}
{{- end }}
{{- end }}

{{- range $role := list "head" "router" "worker" "prefill" }}
{{- $resources := (get $.Values $role | default dict).resources | default dict }}
{{- range $kind, $amounts := $resources }}
{{- $bytes := include "instep.amount" ($amounts.memory | default 0) | float64 }}
{{- if and (gt $bytes 0.0) (lt $bytes 1e6) }}
{{- fail (printf "%s.resources.%s.memory is %v, less than a megabyte. Write it with Mi or Gi." $role $kind $amounts.memory) }}
{{- end }}
{{- end }}
{{- range $resource, $limit := $resources.limits }}
{{- $request := get ($resources.requests | default dict) $resource }}
{{- if and $request $limit (gt (include "instep.amount" $request | float64) (include "instep.amount" $limit | float64)) }}
{{- fail (printf "%s.resources.requests.%s is %v, more than its limit of %v. Lower the request too." $role $resource $request $limit) }}
{{- end }}
{{- end }}
{{- end }}

{{- $hostMemory := (.Values.kvCache).hostMemory }}
{{- $disk := (.Values.kvCache).disk | default dict }}
{{- range $key, $size := dict "hostMemory" $hostMemory "disk.size" $disk.size }}
{{- if and $size (lt (include "instep.amount" $size | float64) 1e6) }}
{{- fail (printf "kvCache.%s is %v, less than a megabyte. Write it with Mi or Gi." $key $size) }}
{{- end }}
{{- end }}

{{- range $role, $pool := dict "worker" $worker "prefill" $prefill }}
{{- $limit := (($pool.resources).limits).memory }}
{{- if and $hostMemory $limit (ge (include "instep.amount" $hostMemory | float64) (include "instep.amount" $limit | float64)) }}
{{- fail (printf "kvCache.hostMemory is %v, which leaves nothing of %s.resources.limits.memory, %v. Lower the one or raise the other." $hostMemory $role $limit) }}
{{- end }}
{{- end }}

{{- $claim := ((($disk.volume).ephemeral).volumeClaimTemplate).spec }}
{{- range $key, $room := dict "emptyDir.sizeLimit" (($disk.volume).emptyDir).sizeLimit "ephemeral.volumeClaimTemplate.spec.resources.requests.storage" ((($claim).resources).requests).storage }}
{{- if and $room $disk.size (ge (include "instep.amount" $disk.size | float64) (include "instep.amount" $room | float64)) }}
{{- fail (printf "kvCache.disk.size is %v; expected less than kvCache.disk.volume.%s, which is %v." $disk.size $key $room) }}
{{- end }}
{{- end }}

{{- if not (or $worker.rollingUpdate.maxSurge $worker.rollingUpdate.maxUnavailable) }}
{{- fail "worker.rollingUpdate.maxSurge and maxUnavailable are both 0, so no upgrade could start. Set one of them to 1." }}
{{- end }}

{{- if .Values.kuberay.enabled }}
{{- if or (lt (int $worker.replicas) 1) (gt (int $worker.replicas) (int .Values.kuberay.maxWorkers)) }}
{{- fail (printf "worker.replicas is %v; expected 1 to kuberay.maxWorkers, which is %v." $worker.replicas .Values.kuberay.maxWorkers) }}
{{- end }}
{{- if $prefill.replicas }}
{{- $ranks := include "instep.ranks" (list . "worker") }}
{{- if ne (include "instep.ranks" (list . "prefill")) $ranks }}
{{- fail (printf "prefill.tensorParallel x prefill.pipelineParallel must be %s, as for worker: with kuberay.enabled, both run in pods of one size." $ranks) }}
{{- end }}
{{- range $key, $value := omit $prefill "replicas" "threshold" "tensorParallel" "pipelineParallel" }}
{{- if $value }}
{{- fail (printf "prefill.%s is set, but with kuberay.enabled prefill workers run in worker pods. Set worker.%s instead." $key $key) }}
{{- end }}
{{- end }}
{{- end }}
{{- if .Values.secrets.headRedis.name }}
{{- fail "secrets.headRedis is set, but KubeRay runs the head. Set kuberay.gcsFaultToleranceOptions instead." }}
{{- end }}
{{- else if .Values.kuberay.gcsFaultToleranceOptions }}
{{- fail "kuberay.gcsFaultToleranceOptions is set, but kuberay.enabled is false. Set secrets.headRedis instead." }}
{{- end }}

{{- with .Values.podSecurityContext }}
{{- if and .runAsNonRoot (eq (toString .runAsUser) "0") }}
{{- fail "podSecurityContext.runAsUser is 0, which runAsNonRoot forbids, so no container could start." }}
{{- end }}
{{- end }}

{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
{{- fail "ingress.host is empty; expected the name at which clients reach the Ingress." }}
{{- end }}

{{- if and .Values.serviceMonitor.enabled .Values.secrets.tls.name (not .Values.serviceMonitor.tlsConfig) }}
{{- fail "serviceMonitor.tlsConfig is empty, but the routers speak TLS. Give it the certificate's serverName, and its ca if that is private." }}
{{- end }}

{{- if and .Values.serviceMonitor.enabled .Values.prometheusRule.enabled }}
{{- $interval := .Values.serviceMonitor.interval }}
{{- $unit := trunc -1 $interval }}
{{- if gt (mul (trimSuffix $unit $interval) (get (dict "s" 1 "m" 60 "h" 3600) $unit)) 120 }}
{{- fail (printf "serviceMonitor.interval is %s; expected at most 2m. The alerts need two scrapes in 5 minutes." $interval) }}
{{- end }}
{{- end }}

{{- $free := regexFindAll "--[a-z0-9-]+" (.Files.Get "extra-flags.txt") -1 }}
{{- range .Values.extraArgs }}
{{- $flag := splitList "=" (toString .) | first }}
{{- if not (has $flag $free) }}
{{- fail (printf "extraArgs has %s, which is unknown or set from the chart's own values. Expected one of %s." $flag (join ", " $free)) }}
{{- end }}
{{- end }}

{{- $variables := list }}
{{- $own := list (include "instep.rayEnv" .) (include "instep.routerEnv" .) (include "instep.modelEnv" .) }}
{{- if .Values.kuberay.enabled }}{{ $own = append $own (include "instep.raySettings" .) }}{{ end }}
{{- range join "\n" $own | fromYamlArray }}
{{- if has .name $variables }}
{{- fail (printf "extraEnv has %s, which the pod has already. Leave it out." .name) }}
{{- end }}
{{- $variables = append $variables .name }}
{{- end }}

{{- $volumes := list }}
{{- range .Values.extraVolumes }}
{{- if has .name (concat $volumes (list "tmp" "shm" "models" "kv-cache" "api-keys" "tls")) }}
{{- fail (printf "extraVolumes has a volume named %s, and so has the pod already. Rename it." .name) }}
{{- end }}
{{- $volumes = append $volumes .name }}
{{- end }}
{{- $paths := list "/tmp" "/dev/shm" "/models" }}
{{- if $disk.volume }}{{ $paths = append $paths "/kv-cache" }}{{ end }}
{{- range .Values.extraVolumeMounts }}
{{- if has (clean .mountPath) $paths }}
{{- fail (printf "extraVolumeMounts has %s, where the pod has a volume already. For /models, use modelCache." .mountPath) }}
{{- end }}
{{- $paths = append $paths (clean .mountPath) }}
{{- if not (has .name $volumes) }}
{{- fail (printf "extraVolumeMounts names %s, which is not in extraVolumes." .name) }}
{{- end }}
{{- end }}
