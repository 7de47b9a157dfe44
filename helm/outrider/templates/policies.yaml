{{- if .Values.disruptionBudget.enabled }}
{{- range $role := list "gateway" "target" }}
{{- /* A budget for a lone pod would block every drain of its node. */}}
{{- $group := get $.Values $role }}
{{- $pods := divf $group.replicas (include "outrider.replicasPerPod" $group) | ceil | int }}
{{- if gt $pods 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "outrider.metadata" (list $ (printf "-%s" $role)) }}
spec:
  # Not maxUnavailable, which needs an owner with a scale subresource.
  minAvailable: {{ sub $pods 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "outrider.componentLabels" (list $ $role) | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
{{- with .Values.networkPolicy }}{{ if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "outrider.metadata" (list $ "") }}
spec:
  podSelector:
    matchLabels:
      {{- include "outrider.selector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "outrider.selector" $ | nindent 14 }}
    - ports: [{port: 8000}, {port: 8001}]
      from: {{ toJson .apiFrom }}
    - ports: [{port: 8000}, {port: 8265}]
      from: {{ toJson (required "networkPolicy.operatorFrom must not be empty" (.operatorFrom | default nil)) }}
{{- end }}{{ end }}
