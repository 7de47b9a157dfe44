{{- if and .Values.modelCache.persistent (not .Values.modelCache.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "outrider.metadata" (list . "-models") }}
spec:
  {{- include "outrider.claim" .Values.modelCache | nindent 2 }}
{{- end }}
{{- if not (or .Values.checkpoints.url .Values.checkpoints.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "outrider.metadata" (list . "-checkpoints") }}
  annotations: {helm.sh/resource-policy: keep}  # what was learned outlives the release
spec:
  {{- include "outrider.claim" .Values.checkpoints | nindent 2 }}
{{- end }}
