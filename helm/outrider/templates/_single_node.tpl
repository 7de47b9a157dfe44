{{/* A Service and a StatefulSet of one pod. Takes root, name, port, user, values, holdsPrompts, and the rest of the container. */}}
{{- define "outrider.singleNode" -}}
{{- $labels := include "outrider.componentLabels" (list .root .name) -}}
apiVersion: v1
kind: Service
{{ include "outrider.metadata" (list .root (printf "-%s" .name)) }}
spec:
  selector:
    {{- $labels | nindent 4 }}
  ports:
    - {name: client, port: {{ .port }}}
---
apiVersion: apps/v1
kind: StatefulSet
{{ include "outrider.metadata" (list .root (printf "-%s" .name)) }}
spec:
  serviceName: {{ include "outrider.name" .root }}-{{ .name }}
  {{- if .holdsPrompts }}
  # Without its broker, nothing would ever expire them.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Retain}
  {{- end }}
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
    spec:
      {{- include "outrider.podSecurity" .user | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: {{ .name }}
          image: {{ quote .values.image }}
          {{- include "outrider.containerSecurity" . | nindent 10 }}
          ports: [{name: client, containerPort: {{ .port }}}]
          readinessProbe: {tcpSocket: {port: client}}
          volumeMounts: [{name: data, mountPath: /data}]
          {{- .container | nindent 10 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        {{- include "outrider.claim" .values | nindent 8 }}
{{- end }}
