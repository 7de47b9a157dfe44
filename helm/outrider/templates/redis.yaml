{{- define "outrider.redisContainer" -}}
{{- /* Stored responses take at most a third of maxmemory. With no dump beside it, their log then fits in 1Gi. */ -}}
{{- $limits := ternary `, --maxmemory, 768mb, --save, ""` "" (eq (index . 1) "redis") -}}
command: [redis-server, --dir, /data, --appendonly, "yes", --requirepass, $(PASSWORD){{ $limits }}]
resources: {requests: {cpu: 100m, memory: 384Mi}, limits: {memory: 1Gi}}
env:
  {{- include "outrider.secretEnv" (list "PASSWORD" (include "outrider.servicesSecretName" (index . 0)) (index . 1) false) | nindent 2 }}
{{- end }}
{{- range $name, $isWanted := dict "redis" (not .Values.redis.external) "head-redis" (include "outrider.ownHeadRedis" .) }}
{{- if $isWanted }}
---
{{ include "outrider.singleNode" (dict "root" $ "name" $name "port" 6379 "user" 999 "values" $.Values.redis "container" (include "outrider.redisContainer" (list $ $name))) }}
{{- end }}
{{- end }}
