{{- /* Takes a Secret's present data and a key. A random value is made once, and kept across upgrades. */ -}}
{{- define "outrider.keptOrRandom" }}{{ get (index . 0) (index . 1) | default (randAlphaNum 40 | b64enc) }}{{ end -}}
{{- $name := include "outrider.name" . -}}
{{- /* Even an empty list has a kind, so this is empty only for a render that cannot ask the cluster. */ -}}
{{- $isOnline := lookup "v1" "Secret" .Release.Namespace "" -}}
{{- $needsPasswords := or (not .Values.redis.external) (include "outrider.ownHeadRedis" .) -}}
{{- if not $isOnline -}}
  {{- $missing := list -}}
  {{- with .Values.secrets -}}
    {{- if not (or .existingSecret (and .apiKey .adminKey)) }}{{ $missing = append $missing "secrets.existingSecret" }}{{ end -}}
    {{- if and $needsPasswords (not .servicesSecret) }}{{ $missing = append $missing "secrets.servicesSecret" }}{{ end -}}
  {{- end -}}
  {{- with $missing -}}
    {{- fail (printf "without a cluster to ask, as under helm template or Argo CD, each render would make new passwords: set %s" (join " and " .)) -}}
  {{- end -}}
{{- end -}}
{{- if and $isOnline (not .Values.secrets.servicesSecret) -}}
{{- $services := (lookup "v1" "Secret" .Release.Namespace (printf "%s-services" $name)).data | default dict -}}
apiVersion: v1
kind: Secret
{{ include "outrider.metadata" (list . "-services") }}
data:
  {{- range list "redis" "head-redis" }}
  {{ . }}: {{ include "outrider.keptOrRandom" (list $services .) | quote }}
  {{- end }}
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
