{{- $name := include "outrider.name" . }}
{{- if .Values.monitoring.podMonitor }}
---
# Any gateway answers for the whole cluster, so it is scraped once, through the head's proxy.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "outrider.metadata" (list . "" .Values.monitoring.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "outrider.componentLabels" (list . "head") | nindent 6 }}
  podMetricsEndpoints:
    - {port: serve, path: /metrics, interval: 15s}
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
