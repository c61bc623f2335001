{{/* Autoscaling on the Operator's Prometheus needs it too. */}}
{{- define "instep.hasServiceMonitor" -}}
{{- $autoscaling := .Values.autoscaling | default dict }}
{{- if or .Values.serviceMonitor.enabled (and $autoscaling.enabled (not $autoscaling.prometheus.address)) }}true{{ end }}
{{- end }}

{{- if include "instep.hasServiceMonitor" . }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "instep.metadata" (list . "") | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "instep.roleSelector" (list . "router") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      scheme: {{ include "instep.scheme" . }}
      interval: {{ .Values.serviceMonitor.interval }}
      {{- with .Values.serviceMonitor.tlsConfig }}
      tlsConfig: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}

{{- if .Values.prometheusRule.enabled }}
{{- /* Narrowed to this release, or each release's rules would fire for all of them. */}}
{{- $release := printf "namespace=%q, job=%q" .Release.Namespace (include "instep.name" .) }}
{{- /* A canary is a job of its own. Its loss is no outage, so only the warnings cover it. */}}
{{- $withCanary := printf `namespace=%q, job=~"%s(-canary)?"` .Release.Namespace (include "instep.name" .) }}
{{- $thresholds := dict
  "InstepSlowFirstToken" .Values.prometheusRule.firstTokenSeconds
  "InstepSlowTokens" .Values.prometheusRule.betweenTokensSeconds
}}
{{- $alerts := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- range $rule := (first $alerts.groups).rules }}
{{- $scope := and ($.Values.canary).replicas (eq $rule.labels.severity "warning") | empty | ternary $release $withCanary }}
{{- $expr := replace `job=~".*instep.*"` $scope $rule.expr }}
{{- with get $thresholds $rule.alert }}
{{- $expr = regexReplaceAll `[0-9.]+\s*$` $expr (toString .) }}
{{- end }}
{{- $_ := set $rule "expr" $expr }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "instep.metadata" (list . "") | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- toYaml $alerts | nindent 2 }}
{{- end }}

{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
{{- $dashboard := base $path | trimSuffix ".json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "instep.metadata" (list $ (printf "-dashboard-%s" $dashboard)) | nindent 2 }}
    {{- with $.Values.dashboards.labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  instep-{{ $dashboard }}.json: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
