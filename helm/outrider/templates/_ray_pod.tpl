{{/* Takes the root and a role. Every Ray pod gets all the secrets, because any node may build the applications. */}}
{{- define "outrider.rayPod" -}}
{{- $root := index . 0 }}{{ $role := index . 1 -}}
{{- $v := $root.Values }}{{ $group := get $v $role -}}
{{- $name := include "outrider.name" $root }}{{ $secret := include "outrider.secretName" $root -}}
{{- $resources := deepCopy $group.resources -}}
{{- if $group.gpus }}{{ $_ := set $resources "limits" (merge (dict $v.gpuResource ($group.tensorParallel | default 1 | int)) ($resources.limits | default dict)) }}{{ end -}}
{{- $mounted := dict "tls" ($v.tls).secret "tenants" $v.secrets.keysFileSecret "kafka-ca" $v.kafka.caSecret "kafka-client" $v.kafka.clientSecret -}}
metadata:
  labels:
    {{- include "outrider.componentLabels" (list $root $role) | nindent 4 }}
  # A change here starts a new cluster. One model's gateway must not meet another's target. KubeRay would also
  # ignore tolerations, and add a new role to the live cluster.
  annotations: {{ merge (dict "outrider/built-for" (toJson (list $v.model $v.learn (include "outrider.workerRoles" $root) $group.tolerations))) $v.podAnnotations | toJson }}
spec:
  {{- include "outrider.pod" $root | nindent 2 }}
  {{- /* KubeRay lets the head's account patch every pod of the namespace, for the autoscaler. */}}
  {{- with ternary $v.head.serviceAccountName $v.serviceAccountName (eq $role "head") }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  automountServiceAccountToken: {{ eq $role "head" }}
  terminationGracePeriodSeconds: {{ add $v.drainSeconds 15 }}
  {{- /* No empty map: server-side apply turns one that had entries into a null, which the RayService's schema refuses. */}}
  {{- with $group.nodeSelector }}
  nodeSelector: {{ toJson . }}
  {{- end }}
  tolerations: {{ toJson $group.tolerations }}
  {{- include "outrider.affinity" (list $root $role $group.affinity) | nindent 2 }}
  {{- if and $v.modelCache.prefetch (ne $role "head") }}
  initContainers:
    - name: wait-for-models
      {{- include "outrider.image" $root | nindent 6 }}
      command: [sh, -c, 'until outrider fetch "$@"; do sleep 10; done', sh, {{ include "outrider.models" $root }}]
      env: [{name: HF_HOME, value: /models}, {name: HF_HUB_OFFLINE, value: "1"}]
      volumeMounts:
        - {name: models, mountPath: /models}
        {{- with $v.extraVolumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  {{- end }}
  containers:
    - name: ray
      {{- include "outrider.image" $root | nindent 6 }}
      resources: {{ toJson $resources }}
      ports:
        - {name: serve, containerPort: 8000}
        - {name: replica-metrics, containerPort: 8001}  # KubeRay gives the name metrics to Ray's own
        {{- if eq $role "head" }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- end }}
      {{- if eq $role "gateway" }}
      readinessProbe:
        # It also fails while another cluster is the active one. Three failures give that one's pods time to be ready.
        httpGet: {path: "/health?active", port: serve, scheme: {{ include "outrider.scheme" $root | upper }}}
        periodSeconds: 5
        timeoutSeconds: 4
        failureThreshold: 3
      lifecycle:
        preStop:
          sleep: {seconds: {{ max $v.drainSeconds 1 }}}
      {{- else if ne $role "head" }}
      readinessProbe:
        # A replica holds this lock from when its model is loaded.
        exec:
          command: [sh, -c, 'flock -n -E 7 "$0" true; test $? = 7', /state/outrider/{{ $role }}.ready]
        periodSeconds: 5
        timeoutSeconds: 3
      {{- end }}
      env:
        - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
        - {name: RAY_USAGE_STATS_REPORT_URL, value: ""}
        - {name: RAY_worker_niceness, value: "0"}
        - {name: RAY_worker_oom_score_adjustment, value: "0"}
        - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
        - {name: RAY_SERVE_ENABLE_DIRECT_INGRESS, value: "0"}
        - {name: RAY_SERVE_USE_GRPC_BY_DEFAULT, value: "0"}
        - {name: RAY_SERVE_PROXY_USE_GRPC, value: "1"}
        - {name: RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE, value: "1"}
        - {name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH, value: "1073741824"}
        - {name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: outrider_cluster.proxy.middlewares}
        - {name: KUBERAY_SERVE_SERVICE, value: "{{ $name }}-serve-svc:8000"}
        - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ quote $v.drainSeconds }}}
        - {name: RAY_ROTATION_MAX_BYTES, value: {{ mul $v.storage.logFileMiB 1048576 | quote }}}
        - {name: RAY_ROTATION_BACKUP_COUNT, value: {{ quote $v.storage.logBackups }}}
        - {name: OUTRIDER_METRICS_PORT, value: "8001"}
        {{- include "outrider.hubEnv" $root | nindent 8 }}
        {{- if $v.modelCache.prefetch }}
        - {name: HF_HUB_OFFLINE, value: "1"}
        {{- end }}
        {{- include "outrider.secretEnv" (list "OUTRIDER_API_KEY" $secret "api-key" false) | nindent 8 }}
        {{- include "outrider.secretEnv" (list "OUTRIDER_ADMIN_KEY" $secret "admin-key" false) | nindent 8 }}
        {{- if and $v.kafka.sasl (include "outrider.trains" $root) }}
        {{- include "outrider.secretEnv" (list "OUTRIDER_KAFKA_PASSWORD" $secret "kafka-password" false) | nindent 8 }}
        {{- end }}
        {{- if $v.redis.external }}
        {{- include "outrider.secretEnv" (list "OUTRIDER_REDIS" $secret "redis-url" false) | nindent 8 }}
        {{- else }}
        {{- include "outrider.secretEnv" (list "REGISTRY_PASSWORD" (include "outrider.servicesSecretName" $root) "redis" false) | nindent 8 }}
        - {name: OUTRIDER_REDIS, value: "redis://:$(REGISTRY_PASSWORD)@{{ $name }}-redis:6379/0"}
        {{- end }}
        {{- with $v.extraEnv }}{{ toYaml . | nindent 8 }}{{ end }}
      volumeMounts:
        - {name: ray-logs, mountPath: /tmp/ray}
        - {name: state, mountPath: /state}
        - {name: models, mountPath: /models}
        {{- if include "outrider.mountsCheckpoints" (list $root $role) }}
        - {name: checkpoints, mountPath: /checkpoints}
        {{- end }}
        {{- range $volume, $source := $mounted }}{{ if $source }}
        - {name: {{ $volume }}, mountPath: /secrets/{{ $volume }}, readOnly: true}
        {{- end }}{{ end }}
        {{- with $v.extraVolumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
    {{- with $v.extraContainers }}{{ toYaml . | nindent 4 }}{{ end }}
  volumes:
    - {name: ray-logs, emptyDir: {sizeLimit: {{ $v.storage.logs }}}}
    - {name: state, emptyDir: {sizeLimit: {{ $v.storage.state }}}}
    {{- include "outrider.modelsVolume" $root | nindent 4 }}
    {{- if include "outrider.mountsCheckpoints" (list $root $role) }}
    - name: checkpoints
      persistentVolumeClaim: {claimName: {{ $v.checkpoints.existingClaim | default (printf "%s-checkpoints" $name) | quote }}}
    {{- end }}
    {{- range $volume, $source := $mounted }}{{ if $source }}
    - {name: {{ $volume }}, secret: {secretName: {{ quote $source }}}}
    {{- end }}{{ end }}
    {{- with $v.extraVolumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}
