{{/* What values.schema.json cannot say: values that are needed, or that exclude each other. */}}
{{- $worker := .Values.worker }}
{{- $prefill := .Values.prefill | default dict }}

{{- if not .Values.image.repository }}
{{- fail "image.repository is empty; expected the name of an image that you built from the project's Dockerfile." }}
{{- end }}

{{- range $key, $used := dict "autoscaling.enabled" (.Values.autoscaling).enabled "extraModels" .Values.extraModels "canary.replicas" (.Values.canary).replicas }}
{{- if and $used $.Values.kuberay.enabled }}
{{- fail (printf "%s is set, and so is kuberay.enabled, with which one router pod runs and scales one model. Choose one." $key) }}
{{- end }}
{{- end }}

{{- if and (.Values.canary).replicas .Values.extraModels }}
{{- fail "canary.replicas is set, and so is extraModels; a canary takes a release with one model." }}
{{- end }}

{{- $_ := include "instep.eachVariant" (list . "instep.checkModel") }}

{{- $names := dict }}
{{- $sources := dict }}
{{- range include "instep.variants" . | fromJsonArray }}
{{- if ne .name "canary" }}
{{- $at := .name | empty | ternary "" (printf "extraModels.%s." .name) }}
{{- $model := .values.model }}
{{- $source := printf "%s@%s" $model.name ($model.revision | default "") }}
{{- with get $sources $source }}
{{- fail (printf "%s and %smodel.name are the same, with the same revision, so routers could not tell their workers apart." . $at) }}
{{- end }}
{{- $_ := set $sources $source (print $at "model.name") }}
{{- $served := dict (print $at "model.servedName") ($model.servedName | default $model.name) }}
{{- range $name, $_ := .values.adapters }}{{ $_ := set $served (print $at "adapters." $name) $name }}{{ end }}
{{- range $key, $name := $served }}
{{- with get $names $name }}
{{- fail (printf "%s and %s both serve as %s. Rename one." . $key $name) }}
{{- end }}
{{- $_ := set $names $name $key }}
{{- end }}
{{- end }}
{{- end }}

{{- if hasKey (include "instep.valkeyServers" . | fromJson) "contexts" }}
{{- $valkey := .Values.valkey }}
{{- $contexts := include "instep.amount" $valkey.contextMemory | float64 }}
{{- $limit := (($valkey.resources).limits).memory }}
{{- if lt $contexts 8e6 }}
{{- fail (printf "valkey.contextMemory is %v; expected at least 8Mi." $valkey.contextMemory) }}
{{- end }}
{{- if and $limit (lt (include "instep.amount" $limit | float64) (mulf $contexts 2)) }}
{{- fail (printf "valkey.resources.limits.memory is %v; expected at least twice valkey.contextMemory, which is %v, since Valkey forks to compact its log." $limit $valkey.contextMemory) }}
{{- end }}
{{- if and $valkey.persistence.enabled (lt (include "instep.amount" $valkey.persistence.size | float64) (mulf $contexts 5)) }}
{{- fail (printf "valkey.persistence.size is %v; expected at least five times valkey.contextMemory, which is %v, or the log of contexts could leave the head no room." $valkey.persistence.size $valkey.contextMemory) }}
{{- end }}
{{- end }}

{{- $hostMemory := (.Values.kvCache).hostMemory }}
{{- $disk := (.Values.kvCache).disk | default dict }}
{{- range $key, $size := dict "hostMemory" $hostMemory "disk.size" $disk.size }}
{{- if and $size (lt (include "instep.amount" $size | float64) 1e6) }}
{{- fail (printf "kvCache.%s is %v, less than a megabyte. Write it with Mi or Gi." $key $size) }}
{{- end }}
{{- end }}

{{- $claim := ((($disk.volume).ephemeral).volumeClaimTemplate).spec }}
{{- range $key, $room := dict "emptyDir.sizeLimit" (($disk.volume).emptyDir).sizeLimit "ephemeral.volumeClaimTemplate.spec.resources.requests.storage" ((($claim).resources).requests).storage }}
{{- if and $room $disk.size (ge (include "instep.amount" $disk.size | float64) (include "instep.amount" $room | float64)) }}
{{- fail (printf "kvCache.disk.size is %v; expected less than kvCache.disk.volume.%s, which is %v." $disk.size $key $room) }}
{{- end }}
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
{{- range $key, $value := omit $prefill "replicas" "threshold" "targetRequests" "tensorParallel" "pipelineParallel" }}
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

{{- $gateway := .Values.gateway | default dict }}
{{- if $gateway.enabled }}
{{- if not $gateway.parentRefs }}
{{- fail "gateway.enabled is true, but gateway.parentRefs is empty; expected the Gateway, such as [{name: public}]." }}
{{- end }}
{{- if not (or $gateway.hostnames .Values.allowedHosts .Values.secrets.apiKeys.name) }}
{{- fail "gateway.hostnames is empty, and without secrets.apiKeys routers answer only to names that they know. List them there, or in allowedHosts." }}
{{- end }}
{{- range $gateway.grpcHostnames }}
{{- if or (not $gateway.hostnames) (has . $gateway.hostnames) }}
{{- fail (printf "gateway.grpcHostnames has %s, which gateway.hostnames covers too. A Gateway may refuse an HTTPRoute and a GRPCRoute with one name." .) }}
{{- end }}
{{- end }}
{{- end }}

{{- if and (include "instep.hasServiceMonitor" .) .Values.secrets.tls.name (not .Values.serviceMonitor.tlsConfig) }}
{{- fail "serviceMonitor.tlsConfig is empty, but with secrets.tls the routers speak TLS. Give it the certificate's serverName, and its ca if that is private." }}
{{- end }}

{{- if and .Values.serviceMonitor.enabled .Values.prometheusRule.enabled }}
{{- $interval := .Values.serviceMonitor.interval }}
{{- $unit := trunc -1 $interval }}
{{- if gt (mul (trimSuffix $unit $interval) (get (dict "s" 1 "m" 60 "h" 3600) $unit)) 120 }}
{{- fail (printf "serviceMonitor.interval is %s; expected at most 2m. The alerts need two scrapes in 5 minutes." $interval) }}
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
{{- if has .name (concat $volumes (list "tmp" "shm" "models" "kv-cache" "api-keys" "tls" "config")) }}
{{- fail (printf "extraVolumes has a volume named %s, and so has the pod already. Rename it." .name) }}
{{- end }}
{{- $volumes = append $volumes .name }}
{{- end }}
{{- $paths := list "/tmp" "/dev/shm" "/models" }}
{{- if $disk.volume }}{{ $paths = append $paths "/kv-cache" }}{{ end }}
{{- if .Values.extraModels }}{{ $paths = append $paths "/config" }}{{ end }}
{{- range .Values.extraVolumeMounts }}
{{- if has (clean .mountPath) $paths }}
{{- fail (printf "extraVolumeMounts has %s, where the pod has a volume already. For /models, use modelCache." .mountPath) }}
{{- end }}
{{- $paths = append $paths (clean .mountPath) }}
{{- if not (has .name $volumes) }}
{{- fail (printf "extraVolumeMounts names %s, which is not in extraVolumes." .name) }}
{{- end }}
{{- end }}
