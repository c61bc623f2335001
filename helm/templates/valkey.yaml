{{- $servers := include "instep.valkeyServers" . | fromJson }}
{{- if $servers }}
{{- $valkey := .Values.valkey }}
{{- $name := printf "%s-valkey" (include "instep.name" .) }}
{{- if $valkey.persistence.enabled }}
---
{{- /* Not a claim template, which could not grow, and would keep prompts after an uninstall. */}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "instep.metadata" (list . "-valkey") | nindent 2 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $valkey.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $valkey.persistence.size }}}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "instep.metadata" (list . "-valkey") | nindent 2 }}
spec:
  {{- /* So that neither server waits for the other. Their clients wait for each. */}}
  publishNotReadyAddresses: true
  selector: {{- include "instep.roleSelector" (list . "valkey") | nindent 4 }}
  ports:
    {{- range $server, $port := $servers }}
    - {name: {{ $server }}, port: {{ $port }}, targetPort: {{ $server }}}
    {{- end }}
---
{{- /* Not a Deployment, which may start a pod while the last one still writes to the volume. */}}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "instep.metadata" (list . "-valkey") | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  {{- /* Or a pod that cannot start would hold up the upgrade that mends it. */}}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "instep.roleSelector" (list . "valkey") | nindent 6 }}
  template:
    metadata: {{- include "instep.podMetadata" (list . "valkey") | nindent 6 }}
    spec:
      {{- include "instep.pod" . | nindent 6 }}
      {{- include "instep.rolePod" (list . "valkey") | nindent 6 }}
      automountServiceAccountToken: false
      {{- /* A server for each use: a full one refuses every write, and that would end Ray's head. */}}
      containers:
        {{- range $server, $port := $servers }}
        - name: {{ $server }}
          image: {{ quote $valkey.image }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- include "instep.containerSecurity" $ | nindent 12 }}
          command: [valkey-server]
          args:
            {{- $settings := dict
              "port" $port
              "requirepass" "$(REDISCLI_AUTH)"
              "dir" "/data"
              "save" ""
              "appendonly" "yes"
              "appendfsync" "always"
              "maxmemory-policy" "noeviction"
            }}
            {{- if eq $server "contexts" }}
            {{- $_ := set $settings "maxmemory" (include "instep.amount" $valkey.contextMemory | float64 | int64) }}
            {{- end }}
            {{- range $setting, $value := $settings }}
            - {{ printf "--%s" $setting }}
            - {{ toString $value | quote }}
            {{- end }}
          env: {{- include "instep.valkeyPassword" (list $ "REDISCLI_AUTH") | indent 12 }}
          ports:
            - {name: {{ $server }}, containerPort: {{ $port }}}
          {{- $ping := include "instep.valkeyPing" $port }}
          startupProbe:
            {{- $ping | nindent 12 }}
            periodSeconds: 1
            failureThreshold: 600
          readinessProbe:
            {{- $ping | nindent 12 }}
            periodSeconds: 5
            failureThreshold: 3
          livenessProbe:
            {{- $ping | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 6
          resources: {{- eq $server "head" | ternary $valkey.headResources $valkey.resources | toYaml | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data, subPath: {{ $server }}}
        {{- end }}
      volumes:
        - name: data
          {{- if $valkey.persistence.enabled }}
          persistentVolumeClaim: {claimName: {{ $name }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
{{- end }}
