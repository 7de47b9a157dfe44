{{- define "outrider.kafkaContainer" -}}
resources: {requests: {cpu: 250m, memory: 1Gi}, limits: {memory: 2Gi}}
env:
  - {name: KAFKA_HEAP_OPTS, value: -Xmx768m}
  - {name: KAFKA_NODE_ID, value: "1"}
  - {name: KAFKA_PROCESS_ROLES, value: "broker,controller"}
  - {name: KAFKA_LISTENERS, value: "PLAINTEXT://:9092,CONTROLLER://localhost:9093"}
  - {name: KAFKA_ADVERTISED_LISTENERS, value: "PLAINTEXT://{{ include "outrider.name" . }}-kafka:9092"}
  - {name: KAFKA_CONTROLLER_LISTENER_NAMES, value: CONTROLLER}
  - {name: KAFKA_CONTROLLER_QUORUM_VOTERS, value: "1@localhost:9093"}
  - {name: KAFKA_LOG_DIRS, value: /data/kafka}
  - {name: KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR, value: "1"}
{{- end }}
{{- if include "outrider.ownKafka" . }}
{{ include "outrider.singleNode" (dict "root" . "name" "kafka" "port" 9092 "user" 1000 "values" .Values.kafka "holdsPrompts" true "container" (include "outrider.kafkaContainer" .)) }}
{{- end }}
