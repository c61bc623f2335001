{{/* Takes (list $ query threshold). The threshold is for one replica, so each query is a total. */}}
{{- define "instep.trigger" -}}
{{- $autoscaling := (first .).Values.autoscaling -}}
- type: prometheus
  metricType: AverageValue
  metadata:
    {{- $own := dict "query" (index . 1) "threshold" (last . | toString) }}
    {{- $_ := set $own "serverAddress" ($autoscaling.prometheus.address | default (printf "http://prometheus-operated.%s.svc:9090" $autoscaling.prometheus.namespace)) }}
    {{- /* Or a router that cannot be scraped would pass for an idle one, and the pool shrink. */}}
    {{- $_ := set $own "ignoreNullValues" "false" }}
    {{- toYaml (merge $own ($autoscaling.prometheus.metadata | default dict)) | nindent 4 }}
  {{- with $autoscaling.prometheus.authenticationRef }}
  authenticationRef: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* Takes (list $ role). */}}
{{- define "instep.scaledObject" -}}
{{- $ := first . }}
{{- $autoscaling := $.Values.autoscaling | default dict }}
{{- if $autoscaling.enabled }}
{{- $pool := include "instep.roleValues" . | fromJson }}
{{- $name := include "instep.poolName" . }}
{{- $of := printf "{namespace=%q, job=%q, model=%q}" $.Release.Namespace (include "instep.name" $) (include "instep.servedName" $) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "instep.poolMetadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    {{- include "instep.poolKind" . | nindent 4 }}
    name: {{ $name }}
  minReplicaCount: {{ int $pool.replicas }}
  maxReplicaCount: {{ int $pool.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ $name }}
      {{- /* KEDA's cooldownPeriod is only for scaling to zero. */}}
      behavior:
        scaleUp:
          stabilizationWindowSeconds: {{ int $autoscaling.scaleUpDelay }}
        scaleDown:
          stabilizationWindowSeconds: {{ int $autoscaling.scaleDownDelay }}
          {{- /* One drains at a time, so that its streams move to workers that stay. */}}
          policies:
            - {type: Pods, value: 1, periodSeconds: {{ min (include "instep.workerGrace" $) 1800 }}}
  triggers:
    {{- if eq (last .) "prefill" }}
    {{- include "instep.trigger" (list $ (printf "sum(instep_prefill_requests%s)" $of) $pool.targetRequests) | nindent 4 }}
    {{- else }}
    {{- $requests := printf "sum(instep_requests_running%s) + sum(instep_requests_waiting%s)" $of $of }}
    {{- $caches := printf "max(instep_kv_cache_usage_ratio%s) * sum(instep_workers_ready%s)" $of $of }}
    {{- include "instep.trigger" (list $ $requests $pool.targetRequests) | nindent 4 }}
    {{- include "instep.trigger" (list $ $caches $autoscaling.targetCacheUsage) | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}

{{- include "instep.eachPool" (list . "instep.scaledObject") }}
