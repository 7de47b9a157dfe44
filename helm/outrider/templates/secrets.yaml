{{- /* Takes a Secret's present data and a key. A random value is made once, and kept across upgrades. */ -}}
{{- define "outrider.keptOrRandom" }}{{ get (index . 0) (index . 1) | default (randAlphaNum 40 | b64enc) }}{{ end -}}
{{- $name := include "outrider.name" . -}}
{{- $services := (lookup "v1" "Secret" .Release.Namespace (printf "%s-services" $name)).data | default dict -}}
apiVersion: v1
kind: Secret
{{ include "outrider.metadata" (list . "-services") }}
data:
  {{- range list "redis" "head-redis" }}
  {{ . }}: {{ include "outrider.keptOrRandom" (list $services .) | quote }}
  {{- end }}
{{- with .Values.secrets }}{{ if not .existingSecret }}
{{- $present := (lookup "v1" "Secret" $.Release.Namespace $name).data | default dict }}
---
apiVersion: v1
kind: Secret
{{ include "outrider.metadata" (list $ "") }}
data:
  {{- range $key, $value := dict "api-key" .apiKey "admin-key" .adminKey }}
  {{ $key }}: {{ b64enc $value | default (include "outrider.keptOrRandom" (list $present $key)) | quote }}
  {{- end }}
  {{- $optional := dict "hub-token" .hubToken "kafka-password" .kafkaPassword "redis-url" .redisUrl "head-redis-password" .headRedisPassword }}
  {{- range $key, $value := $optional }}{{ if $value }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}{{ end }}
{{- end }}{{ end }}
