{{- define "outrider.prefetchPod" -}}
metadata:
  labels:
    {{- include "outrider.componentLabels" (list . "prefetch") | nindent 4 }}
spec:
  {{- include "outrider.pod" . | nindent 2 }}
  {{- include "outrider.affinity" (list . "prefetch" dict) | nindent 2 }}
  restartPolicy: OnFailure
  automountServiceAccountToken: false
  containers:
    - name: fetch
      {{- include "outrider.image" . | nindent 6 }}
      command: [outrider, fetch, {{ include "outrider.models" . }}]
      resources: {requests: {cpu: 500m, memory: 1Gi}}
      env:
        {{- include "outrider.hubEnv" . | nindent 8 }}
        {{- with .Values.extraEnv }}{{ toYaml . | nindent 8 }}{{ end }}
      volumeMounts:
        - {name: models, mountPath: /models}
        {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    {{- include "outrider.modelsVolume" . | nindent 4 }}
    {{- with .Values.extraVolumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
{{- if .Values.modelCache.prefetch }}
{{- $pod := include "outrider.prefetchPod" . }}
---
# A Job cannot be changed, so its name follows its content.
apiVersion: batch/v1
kind: Job
{{ include "outrider.metadata" (list . (printf "-fetch-%s" (sha256sum $pod | trunc 8))) }}
spec:
  template:
    {{- $pod | nindent 4 }}
{{- end }}
{{- if .Values.retraining.enabled }}
---
apiVersion: batch/v1
kind: CronJob
{{ include "outrider.metadata" (list . "-retrain") }}
spec:
  schedule: {{ quote .Values.retraining.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      activeDeadlineSeconds: 21600
      template:
        metadata:
          labels:
            {{- include "outrider.componentLabels" (list . "retrain") | nindent 12 }}
        spec:
          {{- include "outrider.pod" . | nindent 10 }}
          restartPolicy: Never
          automountServiceAccountToken: false
          containers:
            - name: train
              {{- include "outrider.image" . | nindent 14 }}
              command: [outrider, train, --url, {{ printf "%s://%s:8000" (include "outrider.scheme" .) (include "outrider.host" .) | quote }}]
              resources: {requests: {cpu: 100m, memory: 256Mi}}
              env:
                {{- include "outrider.secretEnv" (list "OUTRIDER_ADMIN_KEY" (include "outrider.secretName" .) "admin-key" false) | nindent 16 }}
          {{- with (.Values.tls).secret }}
                - {name: SSL_CERT_FILE, value: /secrets/tls/tls.crt}
              volumeMounts: [{name: tls, mountPath: /secrets/tls, readOnly: true}]
          volumes:
            - {name: tls, secret: {secretName: {{ quote . }}, items: [{key: tls.crt, path: tls.crt}]}}
          {{- end }}
{{- end }}
