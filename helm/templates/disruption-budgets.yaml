{{- if .Values.disruptionBudget.enabled }}
{{- range $role := prepend (include "instep.pools" . | splitList " ") "router" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "instep.metadata" (list $ (printf "-%s" $role)) | nindent 2 }}
spec:
  {{- if and $.Values.kuberay.enabled (eq $role "worker") }}
  {{- /* Kubernetes cannot read a RayCluster's size, which maxUnavailable needs. */}}
  minAvailable: {{ sub (add $.Values.worker.replicas (include "instep.prefillReplicas" $)) 1 }}
  {{- else }}
  maxUnavailable: 1
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "instep.roleSelector" (list $ $role) | nindent 6 }}
{{- end }}
{{- end }}
