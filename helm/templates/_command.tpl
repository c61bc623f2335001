{{/* Text for args or env. Kubernetes expands $(NAME) there, and reads $$ as one $. */}}
{{- define "instep.literal" -}}
{{ toString . | replace "$" "$$" | toJson }}
{{- end }}

{{/* Takes a dict of flags and their values, and leaves out the empty ones. */}}
{{- define "instep.flags" -}}
{{- range $flag, $value := . }}
{{- if $value }}
{{- /* Numbers from a file are floats, and a large one would print as 1e+06. */}}
{{- if kindIs "float64" $value }}{{ $value = int64 $value }}{{ end }}
- {{ include "instep.literal" (printf "--%s=%v" $flag $value) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "instep.nodeFlags" -}}
- --node-ip=$(POD_IP)
- --probe-port=8081
- --log-format={{ .Values.logFormat }}
{{- end }}

{{- define "instep.joinFlags" -}}
{{ include "instep.nodeFlags" . }}
- --ray-address={{ include "instep.name" . }}-head:6379
- --join-timeout=300
{{- end }}

{{- define "instep.serveFlags" -}}
{{ include "instep.joinFlags" . }}
- --drain-timeout={{ int64 .Values.drainTimeout }}
{{- if eq (.Variant | default "") "canary" }}
- --track=canary
{{- end }}
{{- end }}

{{/* Takes (list $ role). */}}
{{- define "instep.workerFlags" -}}
{{- $values := (first .).Values }}
{{- $pool := include "instep.roleValues" . | fromJson -}}
- --device={{ $pool.gpu.enabled | ternary "cuda" "cpu" }}
{{- include "instep.flags" (dict
  "dtype" $values.model.dtype
  "quantize" $values.model.quantize
  "draft" $values.draft.source
  "draft-tokens" $values.draft.tokens
  "tensor-parallel" $pool.tensorParallel
  "pipeline-parallel" $pool.pipelineParallel
  "gpu-layers" $pool.gpu.layers
  "kv-host-memory" ($values.kvCache).hostMemory
) }}
{{- if (($values.kvCache).disk).volume }}
- --kv-disk=/kv-cache
{{- include "instep.flags" (dict "kv-disk-size" $values.kvCache.disk.size) }}
{{- end }}
{{- end }}

{{/* For routers. With KubeRay, the router pod also starts the prefill workers. */}}
{{- define "instep.prefillFlags" -}}
{{- $prefill := .Values.prefill | default dict }}
{{- include "instep.flags" (dict "prefill-threshold" $prefill.threshold) }}
{{- if and .Values.kuberay.enabled $prefill.replicas }}
{{- include "instep.flags" (dict
  "prefill-workers" $prefill.replicas
  "prefill-tensor-parallel" $prefill.tensorParallel
  "prefill-pipeline-parallel" $prefill.pipelineParallel
) }}
{{- end }}
{{- end }}

{{/* API keys already stop DNS rebinding, so with them host names are checked only on request. */}}
{{- define "instep.siteFlags" -}}
{{- $hosts := list }}
{{- if or .Values.allowedHosts (not .Values.secrets.apiKeys.name) }}
{{- $name := include "instep.name" . }}
{{- $qualified := printf "%s.%s" $name .Release.Namespace }}
{{- $hosts = list $name $qualified (printf "%s.svc" $qualified) (printf "%s.svc.cluster.local" $qualified) }}
{{- if .Values.ingress.enabled }}{{ $hosts = append $hosts .Values.ingress.host }}{{ end }}
{{- if (.Values.gateway).enabled }}
{{- $hosts = concat $hosts (.Values.gateway.hostnames | default list) (.Values.gateway.grpcHostnames | default list) }}
{{- end }}
{{- $hosts = concat $hosts (.Values.allowedHosts | default list) }}
{{- end }}
{{- $origins := .Values.allowedOrigins | default list }}
{{- if not (include "instep.hasUi" .) }}
- --no-ui
{{- else if not $hosts }}
{{- /* Only a listed host is its own origin, so here the page's origins are listed instead. */}}
{{- $public := ternary (list .Values.ingress.host) list .Values.ingress.enabled }}
{{- if (.Values.gateway).enabled }}{{ $public = concat $public (.Values.gateway.hostnames | default list) }}{{ end }}
{{- range uniq $public }}
{{- if not (hasPrefix "*" .) }}{{ $origins = concat $origins (list (print "https://" .) (print "http://" .)) }}{{ end }}
{{- end }}
{{- end }}
{{- include "instep.flags" (dict
  "allowed-hosts" (join "," $hosts)
  "allowed-origins" (join "," $origins)
) }}
{{- end }}

{{- define "instep.extraArgs" -}}
{{- range .Values.extraArgs }}
- {{ include "instep.literal" . }}
{{- end }}
{{- end }}

{{/* The last arguments of a pod that has one model. */}}
{{- define "instep.modelArguments" -}}
{{- $model := .Values.model }}
{{- include "instep.flags" (dict
  "revision" $model.revision
  "served-model-name" $model.servedName
  "max-context" $model.maxContext
) }}
{{- include "instep.extraArgs" . }}
- "--"
- {{ include "instep.literal" .Values.model.name }}
{{- end }}

{{/* Takes (list variable secret), and gives nothing for a secret with no name. */}}
{{- define "instep.secretEnv" -}}
{{- $secret := last . }}
{{- if $secret.name }}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ quote $secret.name }}, key: {{ quote $secret.key }}}
{{- end }}
{{- end }}

{{- define "instep.rayEnv" -}}
{{- $token := .Values.secrets.rayToken }}
{{- $name := $token.name | default (printf "%s-ray-token" (include "instep.name" .)) -}}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
- {name: HOME, value: /tmp}
{{- /* torch names its cache after the user, who may have no entry in /etc/passwd. */}}
- {name: USER, value: instep}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
{{- /* A rebuilt image may have a later patch of Python than the head, which upgrades leave alone. */}}
- {name: RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL, value: minor}
- {name: RAY_AUTH_MODE, value: token}
{{- include "instep.secretEnv" (list "RAY_AUTH_TOKEN" (dict "name" $name "key" $token.key)) }}
{{- end }}

{{- define "instep.routerEnv" -}}
{{- include "instep.secretEnv" (list "INSTEP_ADMIN_KEY" .Values.secrets.adminKey) }}
{{- include "instep.redisEnv" (list . "INSTEP_CONTEXT_STORE" "contexts" .Values.secrets.contextStore) }}
{{- end }}

{{- define "instep.modelEnv" -}}
- {name: HF_HOME, value: /models}
{{- include "instep.secretEnv" (list "HF_TOKEN" .Values.secrets.hubToken) }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}
