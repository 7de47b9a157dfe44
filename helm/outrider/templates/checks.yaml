{{- /* What the schema cannot say. */ -}}
{{- $v := .Values -}}
{{- range $role := list "gateway" "target" "draft" -}}
  {{- $group := get $v $role -}}
  {{- if and $group.maxReplicas (lt (int $group.maxReplicas) (int $group.replicas)) -}}
    {{- fail (printf "%s.maxReplicas must be 0, or at least %s.replicas" $role $role) -}}
  {{- end -}}
{{- end -}}
{{- if and (gt (int $v.target.tensorParallel) 1) $v.target.gpus (lt (float64 $v.target.gpus) 1.0) }}{{ fail "target.tensorParallel needs target.gpus to be 1" }}{{ end -}}
{{- if and $v.modelCache.prefetch (not $v.modelCache.persistent) }}{{ fail "modelCache.prefetch needs modelCache.persistent" }}{{ end -}}
{{- if and $v.modelCache.existingClaim (not $v.modelCache.persistent) }}{{ fail "modelCache.existingClaim needs modelCache.persistent" }}{{ end -}}
{{- if and $v.ingress.enabled (not $v.ingress.host) }}{{ fail "ingress.enabled needs ingress.host" }}{{ end -}}
{{- if and $v.ingress.enabled (not (or $v.ingress.tlsSecret $v.ingress.allowPlainHttp)) }}{{ fail "ingress.enabled needs ingress.tlsSecret, or ingress.allowPlainHttp to send keys and prompts unencrypted" }}{{ end -}}
{{- if and ($v.tls).host (not ($v.tls).secret) }}{{ fail "tls.host needs tls.secret" }}{{ end -}}
{{- if and $v.head.serviceAccountName (eq $v.head.serviceAccountName $v.serviceAccountName) }}{{ fail "head.serviceAccountName must differ from serviceAccountName, because KubeRay lets it patch pods" }}{{ end -}}
{{- if and $v.retraining.enabled (not (include "outrider.trains" .)) }}{{ fail "retraining.enabled needs learn and a draft model" }}{{ end -}}
{{- if and (or $v.kafka.tls $v.kafka.sasl) (not $v.kafka.servers) }}{{ fail "kafka.tls and kafka.sasl need kafka.servers" }}{{ end -}}
{{- if and (or $v.kafka.caSecret $v.kafka.clientSecret) (not $v.kafka.tls) }}{{ fail "kafka.caSecret and kafka.clientSecret need kafka.tls" }}{{ end -}}
{{- if ne (empty $v.kafka.sasl) (empty $v.kafka.username) }}{{ fail "kafka.sasl and kafka.username go together" }}{{ end -}}
{{- if and $v.secrets.redisUrl (not $v.redis.external) }}{{ fail "secrets.redisUrl needs redis.external" }}{{ end -}}
{{- if not $v.secrets.existingSecret -}}
  {{- if and $v.redis.external (not $v.secrets.redisUrl) }}{{ fail "redis.external needs secrets.redisUrl" }}{{ end -}}
  {{- if and $v.kafka.sasl (not $v.secrets.kafkaPassword) }}{{ fail "kafka.sasl needs secrets.kafkaPassword" }}{{ end -}}
  {{- if and $v.secrets.apiKey (eq $v.secrets.apiKey $v.secrets.adminKey) }}{{ fail "secrets.adminKey must differ from secrets.apiKey" }}{{ end -}}
{{- end -}}
