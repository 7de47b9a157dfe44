{{- $name := include "outrider.name" . -}}
{{- $roles := splitList " " (include "outrider.workerRoles" .) -}}
apiVersion: ray.io/v1
kind: RayService
{{ include "outrider.metadata" (list . "") }}
  # KubeRay would add it by rewriting the object, and so own fields that Helm's server-side apply must change.
  finalizers: [ray.io/rayservice-finalizer]
  {{- if .Values.head.faultTolerance.enabled }}
  annotations:
    # After an uninstall, KubeRay's clean-up Job has no Redis password, and it would wait five minutes for the Job.
    ray.io/gcs-ft-deletion-timeout: {{ add .Values.drainSeconds 30 | quote }}
  {{- end }}
spec:
  # The old gateways leave the Service within 20 s of a switch, and their requests then get drainSeconds.
  rayClusterDeletionDelaySeconds: {{ add .Values.drainSeconds 30 }}
  {{- if (.Values.tls).secret }}
  excludeHeadPodFromServeSvc: true  # KubeRay would check its proxy over plain HTTP
  {{- end }}
  serveConfigV2: |
    {{- include "outrider.serveConfig" . | nindent 4 }}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
      {{- with .Values.secrets.rayTokenSecret }}
      secretName: {{ quote . }}
      {{- end }}
    # Always: KubeRay applies no change to a group's counts, so pods follow the replicas that Serve asks for.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      {{- include "outrider.containerSecurity" . | nindent 6 }}
    {{- with .Values.head.faultTolerance }}{{ if .enabled }}
    gcsFaultToleranceOptions:
      redisAddress: {{ .redisAddress | default (printf "%s-head-redis:6379" $name) | quote }}
      redisPassword:
        valueFrom:
          {{- if .redisAddress }}
          secretKeyRef: {name: {{ include "outrider.secretName" $ | quote }}, key: head-redis-password, optional: true}
          {{- else }}
          secretKeyRef: {name: {{ include "outrider.servicesSecretName" $ | quote }}, key: head-redis}
          {{- end }}
    {{- end }}{{ end }}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0", object-store-memory: "134217728"}
      template:
        {{- include "outrider.rayPod" (list . "head") | nindent 8 }}
    workerGroupSpecs:
      {{- range $role := $roles }}
      {{- $group := get $.Values $role }}
      {{- $perPod := include "outrider.replicasPerPod" $group | int }}
      - groupName: {{ $role }}
        replicas: {{ divf ($group.replicas | default 1) $perPod | ceil | int }}
        minReplicas: 1
        maxReplicas: 1000
        rayStartParams:
          num-cpus: "0"
          num-gpus: {{ ternary ($group.tensorParallel | default 1 | int) 0 (gt (float64 $group.gpus) 0.0) | quote }}
          object-store-memory: "134217728"
          resources: {{ printf "'{\"outrider_%s\": %d}'" $role $perPod | quote }}
        template:
          {{- include "outrider.rayPod" (list $ $role) | nindent 10 }}
      {{- end }}
