{{/* Takes (list $ role). */}}
{{- define "instep.disruptionBudget" -}}
{{- $ := first . }}
{{- $role := last . }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "instep.poolMetadata" . | nindent 2 }}
spec:
  {{- if and $.Values.kuberay.enabled (eq $role "worker") }}
  {{- /* Kubernetes cannot read a RayCluster's size, which maxUnavailable needs. */}}
  minAvailable: {{ sub (add $.Values.worker.replicas (include "instep.prefillReplicas" $)) 1 }}
  {{- else }}
  maxUnavailable: 1
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    {{- if gt (include "instep.nodes" . | int) 1 }}
    {{- $component := include "instep.component" . }}
    {{- include "instep.componentsSelector" (list $ $component (printf "%s-node" $component)) | nindent 4 }}
    {{- else }}
    matchLabels: {{- include "instep.roleSelector" . | nindent 6 }}
    {{- end }}
{{- end }}

{{- if .Values.disruptionBudget.enabled }}
{{- include "instep.disruptionBudget" (list . "router") }}
{{- include "instep.eachPool" (list . "instep.disruptionBudget") }}
{{- end }}
