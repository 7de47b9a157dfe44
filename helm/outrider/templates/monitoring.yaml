{{- $name := include "outrider.name" . }}
{{- if .Values.monitoring.podMonitor }}
---
# Each Ray pod answers for its own replicas. The head has none, and is scraped to learn that it is up.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "outrider.metadata" (list . "" .Values.monitoring.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "outrider.selector" . | nindent 6 }}
    matchExpressions:
      - {key: ray.io/node-type, operator: In, values: [head, worker]}
  podMetricsEndpoints:
    - port: replica-metrics
      path: /metrics
      interval: 15s
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_ray_io_cluster], targetLabel: ray_cluster}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_ray_io_node_type], targetLabel: ray_node_type}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "outrider.metadata" (list . "" .Values.monitoring.labels) }}
spec:
  {{- $rules := .Files.Get "dashboards/alerts.yaml" | replace "job=~\".*outrider.*\"" (printf "job=\"%s/%s\"" .Release.Namespace $name) }}
  {{- fromYaml $rules | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboards }}
{{- range $board := list "serving" "speculation" "learning" }}
---
apiVersion: v1
kind: ConfigMap
{{ include "outrider.metadata" (list $ (printf "-%s" $board) (dict "grafana_dashboard" "1")) }}
data:
  outrider-{{ $board }}.json: {{ $.Files.Get (printf "dashboards/%s.json" $board) | quote }}
{{- end }}
{{- end }}
