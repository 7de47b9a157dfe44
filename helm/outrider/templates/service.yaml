# KubeRay's own Service sends clients to a proxy on any worker, so a GPU node would take their streams down with it.
# This one selects the gateways of every Ray cluster, but only the active cluster's are ready.
apiVersion: v1
kind: Service
{{ include "outrider.metadata" (list . "") }}
spec:
  selector:
    {{- include "outrider.componentLabels" (list . "gateway") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: serve{{ if (.Values.tls).secret }}, appProtocol: https{{ end }}}
{{- with .Values.ingress }}{{ if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
{{ include "outrider.metadata" (list $ "") }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- range $path, $type := dict "/v1" "Prefix" "/health" "Exact" "/tokenize" "Exact" "/detokenize" "Exact" }}
          - path: {{ $path }}
            pathType: {{ $type }}
            backend:
              service: {name: {{ include "outrider.name" $ }}, port: {name: http}}
          {{- end }}
{{- end }}{{ end }}
