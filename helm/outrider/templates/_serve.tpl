{{/* The options of `outrider serve`. Secrets are not among them: they come from the pods' variables. */}}
{{/* A share of a GPU may be a string, as --set makes every fraction. */}}
{{- define "outrider.arguments" -}}
{{- $v := .Values -}}
{{- $options := dict
  "target" $v.model.target
  "placement" (ternary "split" "colocated" (ne (include "outrider.isSplit" .) ""))
  "learn" $v.learn
  "node_groups" true
  "target_gpus" (float64 $v.target.gpus)
  "tensor_parallel" $v.target.tensorParallel
  "trainer_gpus" (float64 $v.trainer.gpus)
  "drain_seconds" $v.drainSeconds
  "state_dir" "/state/outrider"
  "checkpoint_store" ($v.checkpoints.url | default "/checkpoints/outrider") -}}
{{- $optional := dict "draft" (include "outrider.draft" .) "served_model_name" $v.model.name "tokenizer" $v.model.tokenizer "quantize" $v.model.quantize -}}
{{- range $name, $value := $optional }}{{ if $value }}{{ $_ := set $options $name $value }}{{ end }}{{ end -}}
{{- if include "outrider.isSplit" . }}{{ $_ := set $options "draft_gpus" (float64 $v.draft.gpus) }}{{ end -}}
{{- range $name, $path := $v.model.loraModules -}}
  {{- $_ := set $options "lora_modules" (append ($options.lora_modules | default list) (dict "name" $name "path" $path)) -}}
{{- end -}}
{{- if $v.secrets.keysFileSecret }}{{ $_ := set $options "keys_file" "/secrets/tenants/keys.yaml" }}{{ end -}}
{{- if include "outrider.trains" . -}}
  {{- $kafka := dict
    "kafka" ($v.kafka.servers | default (printf "%s-kafka:9092" (include "outrider.name" .)))
    "kafka_topic" $v.kafka.topic
    "kafka_tls" $v.kafka.tls
    "kafka_ca_file" (and $v.kafka.caSecret "/secrets/kafka-ca/ca.crt")
    "kafka_cert_file" (and $v.kafka.clientSecret "/secrets/kafka-client/tls-combined.pem")
    "kafka_sasl" $v.kafka.sasl
    "kafka_username" $v.kafka.username -}}
  {{- range $name, $value := $kafka }}{{ if $value }}{{ $_ := set $options $name $value }}{{ end }}{{ end -}}
{{- end -}}
{{- range $given, $value := $v.options -}}
  {{- $name := replace "-" "_" $given -}}
  {{- if or (hasKey $options $name) (regexMatch "_(key|replicas|gpus)$|^(kafka.*|ssl_.*|model|draft|speculative_config|redis|host|port|keyless|ray_address)$" $name) -}}
    {{- fail (printf "options.%s is set by the chart's own values" $given) -}}
  {{- end -}}
  {{- if and (has $name (list "draft_kv_cache_gb" "draft_deadline_ms")) (not (include "outrider.isSplit" $)) -}}
    {{- fail (printf "options.%s needs placement=split and a draft model" $given) -}}
  {{- end -}}
  {{- $_ := set $options $name $value -}}
{{- end -}}
{{- toJson $options -}}
{{- end }}

{{/* Takes a deployment's name and its values. Serve restarts every replica if the arguments or a policy change,
so counts are kept out of the first, and a fixed count keeps the second. */}}
{{- define "outrider.scale" -}}
{{- $name := index . 0 }}{{ $group := index . 1 -}}
- name: {{ $name }}
  num_replicas: auto
  autoscaling_config:
    min_replicas: {{ $group.replicas }}
    max_replicas: {{ $group.maxReplicas | default $group.replicas }}
    {{- if eq $name "Gateway" }}
    target_ongoing_requests: 128
    {{- else }}
    policy: {policy_function: "outrider_cluster.scaling:follow_load"}
    {{- end }}
{{- end }}

{{- define "outrider.serveConfig" -}}
http_options:
  host: 0.0.0.0
  port: 8000
  {{- if (.Values.tls).secret }}
  ssl_certfile: /secrets/tls/tls.crt
  ssl_keyfile: /secrets/tls/tls.key
  {{- end }}
logging_config: {enable_access_log: false, encoding: JSON}
applications:
  - name: outrider
    route_prefix: /
    import_path: outrider_cluster.applications:serving
    args: {{ include "outrider.arguments" . }}
    deployments:
      {{- include "outrider.scale" (list "Gateway" .Values.gateway) | nindent 6 }}
      {{- include "outrider.scale" (list "Target" .Values.target) | nindent 6 }}
  {{- if include "outrider.isSplit" . }}
  - name: outrider-draft
    route_prefix: null
    import_path: outrider_cluster.applications:drafting
    args: {{ include "outrider.arguments" . }}
    deployments:
      {{- include "outrider.scale" (list "Draft" .Values.draft) | nindent 6 }}
  {{- end }}
  {{- if include "outrider.trains" . }}
  - name: outrider-trainer
    route_prefix: null
    import_path: outrider_cluster.applications:training
    args: {{ include "outrider.arguments" . }}
  {{- end }}
{{- end }}
