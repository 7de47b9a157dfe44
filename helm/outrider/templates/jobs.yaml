{{- define "outrider.prefetchPod" -}}
metadata:
  labels:
    {{- include "outrider.componentLabels" (list . "prefetch") | nindent 4 }}
spec:
  {{- include "outrider.pod" . | nindent 2 }}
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
      volumeMounts: [{name: models, mountPath: /models}]
  volumes:
    {{- include "outrider.modelsVolume" . | nindent 4 }}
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
              command: [outrider, train, --url, "http://{{ include "outrider.name" . }}:8000"]
              resources: {requests: {cpu: 100m, memory: 256Mi}}
              env:
                {{- include "outrider.secretEnv" (list "OUTRIDER_ADMIN_KEY" (include "outrider.secretName" .) "admin-key" false) | nindent 16 }}
{{- end }}
