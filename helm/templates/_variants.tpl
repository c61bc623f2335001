{{/*
A variant is one model with its pods: that of the top-level values, each of extraModels, or the
canary. This gives a JSON list of them. Each has the chart's whole values as they hold for it, so
the templates that render one model render any, given those as .Values and the name as .Variant.
*/}}
{{- define "instep.variants" -}}
{{- $variants := list (dict "name" "" "values" .Values) }}
{{- range $key, $own := .Values.extraModels }}
{{- $values := deepCopy $.Values }}
{{- range $table := list "model" "draft" "adapters" }}
{{- $_ := set $values $table (get $own $table | default dict) }}
{{- end }}
{{- range $setting, $value := $own.worker }}
{{- if has $setting (list "gpu" "rdma" "rollingUpdate") }}
{{- $value = mergeOverwrite (get $values.worker $setting | default dict) $value }}
{{- end }}
{{- $_ := set $values.worker $setting $value }}
{{- end }}
{{- $_ := set $values "prefill" (merge (deepCopy ($own.prefill | default dict)) (pick ($.Values.prefill | default dict) "targetRequests")) }}
{{- $_ := set $values "extraArgs" (concat ($values.extraArgs | default list) ($own.extraArgs | default list)) }}
{{- $variants = append $variants (dict "name" $key "values" $values) }}
{{- end }}
{{- if (.Values.canary).replicas }}
{{- $variants = append $variants (dict "name" "canary" "values" (include "instep.canaryValues" . | fromJson)) }}
{{- end }}
{{- toJson $variants }}
{{- end }}

{{/* The top-level values, with what canary sets in their place. */}}
{{- define "instep.canaryValues" -}}
{{- $canary := .Values.canary }}
{{- $values := deepCopy .Values }}
{{- $_ := set $values.model "servedName" (include "instep.servedName" .) }}
{{- if ($canary.model).name }}{{ $_ := set $values.model "revision" "" }}{{ end }}
{{- range $table := list "image" "model" }}
{{- range $setting, $value := get $canary $table | default dict }}
{{- if $value }}{{ $_ := set (get $values $table) $setting $value }}{{ end }}
{{- end }}
{{- end }}
{{- with $canary.extraArgs }}{{ $_ := set $values "extraArgs" . }}{{ end }}
{{- $_ := set $values.worker "replicas" $canary.replicas }}
{{- $_ := set $values.router "replicas" 1 }}
{{- toJson (omit $values "prefill" "autoscaling") }}
{{- end }}

{{/* Takes (list $ template), and renders that template for each variant. */}}
{{- define "instep.eachVariant" -}}
{{- $root := first . }}
{{- $template := last . }}
{{- range include "instep.variants" $root | fromJsonArray }}
{{ include $template (merge (dict "Values" .values "Variant" .name) (omit $root "Values")) }}
{{- end }}
{{- end }}

{{/* Takes (list $ template), and gives that template (list $ role) for each pool of each variant. */}}
{{- define "instep.eachPool" -}}
{{- $root := first . }}
{{- $template := last . }}
{{- range include "instep.variants" $root | fromJsonArray }}
{{- $scope := merge (dict "Values" .values "Variant" .name) (omit $root "Values") }}
{{- range include "instep.pools" $scope | splitList " " }}
{{ include $template (list $scope .) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "instep.servedName" -}}
{{ .Values.model.servedName | default .Values.model.name }}
{{- end }}

{{/* The routers' file for `--config`: what they must know of each model. */}}
{{- define "instep.modelsFile" -}}
{{- $entries := list }}
{{- range include "instep.variants" . | fromJsonArray }}
{{- $model := .values.model }}
{{- $entry := dict "model" $model.name }}
{{- $adapters := list }}
{{- range $name, $source := .values.adapters }}{{ $adapters = append $adapters (printf "%s=%s" $name $source) }}{{ end }}
{{- range $key, $value := dict
  "revision" $model.revision
  "served-model-name" $model.servedName
  "max-context" $model.maxContext
  "prefill-threshold" (.values.prefill).threshold
  "lora" $adapters
}}
{{- if $value }}{{ $_ := set $entry $key $value }}{{ end }}
{{- end }}
{{- range (get $.Values.extraModels .name | default dict).extraArgs }}
{{- $parts := splitn "=" 2 (trimPrefix "--" .) }}
{{- $_ := set $entry $parts._0 $parts._1 }}
{{- end }}
{{- $entries = append $entries $entry }}
{{- end }}
{{- toYaml (dict "models" $entries) }}
{{- end }}
