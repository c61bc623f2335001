{{/* What every pod's spec has. */}}
{{- define "instep.pod" -}}
{{- /* Kubernetes would set INSTEP_PORT and the like, which look like flags. */ -}}
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ role). */}}
{{- define "instep.podMetadata" -}}
{{- $role := include "instep.roleValues" . | fromJson -}}
labels:
  {{- include "instep.roleSelector" . | nindent 2 }}
  {{- with $role.podLabels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- with $role.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes (list $ role). */}}
{{- define "instep.placement" -}}
{{- $role := include "instep.roleValues" . | fromJson -}}
nodeSelector: {{- toYaml ($role.nodeSelector | default dict) | nindent 2 }}
tolerations: {{- toYaml ($role.tolerations | default list) | nindent 2 }}
affinity: {{- toYaml ($role.affinity | default dict) | nindent 2 }}
{{- with $role.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* Takes (list $ role): the placement, and what else the role's values add to its pods. */}}
{{- define "instep.rolePod" -}}
{{- $role := include "instep.roleValues" . | fromJson -}}
{{ include "instep.placement" . }}
{{- with $role.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- $component := include "instep.component" . }}
{{- $peers := include "instep.componentsSelector" (list (first .) $component (printf "%s-node" $component)) | fromYaml }}
{{- with $role.topologySpreadConstraints }}
topologySpreadConstraints:
  {{- range . }}
  - {{ hasKey . "labelSelector" | ternary . (merge (dict "labelSelector" $peers) .) | toJson }}
  {{- end }}
{{- end }}
{{- /* As init containers that keep running, sidecars start first and outlast the drain. */}}
{{- $containers := list }}
{{- range $role.sidecars }}{{ $containers = append $containers (set . "restartPolicy" "Always") }}{{ end }}
{{- $security := include "instep.containerSecurity" . | fromYaml }}
{{- with concat $containers ($role.initContainers | default list) }}
initContainers:
  {{- range . }}
  - {{ hasKey . "securityContext" | ternary . (merge (dict "securityContext" $security) .) | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "instep.noApiAccess" -}}
automountServiceAccountToken: false
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "instep.container" -}}
image: {{ include "instep.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "instep.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes the size of /dev/shm. */}}
{{- define "instep.scratchVolumes" -}}
- name: tmp
  emptyDir: {}
- name: shm
  emptyDir: {medium: Memory, sizeLimit: {{ quote . }}}
{{- end }}

{{- define "instep.scratchMounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: shm, mountPath: /dev/shm}
{{- end }}

{{- define "instep.modelVolumes" -}}
- name: models
  {{- toYaml (.Values.modelCache | default (dict "emptyDir" dict)) | nindent 2 }}
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "instep.modelMounts" -}}
- {name: models, mountPath: /models}
{{- with .Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Takes the path that start-up waits for, and for how many seconds. */}}
{{- define "instep.probes" -}}
startupProbe:
  httpGet: {path: {{ first . }}, port: probe}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ div (last .) 2 }}
readinessProbe:
  httpGet: {path: /readyz, port: probe}
  periodSeconds: 3
  timeoutSeconds: 3
  failureThreshold: 3
livenessProbe:
  httpGet: {path: /livez, port: probe}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{/* A quantity, such as 250m or 2Gi, as a plain number. */}}
{{- define "instep.amount" -}}
{{- $unit := regexFind "[a-zA-Z]+$" (toString .) }}
{{- $factors := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- mulf (toString . | trimSuffix $unit | float64) (get $factors $unit) }}
{{- end }}
