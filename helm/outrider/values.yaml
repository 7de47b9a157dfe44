image:
  # Build the repository's Dockerfile, and push it where the cluster can pull it.
  repository: outrider
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  target: HuggingFaceTB/SmolLM2-1.7B-Instruct
  draft: HuggingFaceTB/SmolLM2-135M-Instruct  # or none, or several with commas between, as for --draft
  loraModules: {}  # LoRA adapters, as NAME: HUB_NAME, or with an absolute path in extraVolumeMounts

# split: the draft has replicas of its own. colocated: it runs inside each target.
placement: split
learn: true
# Other options of `outrider serve`, such as max_model_len, store_responses, strict_fields or vllm_metrics.
options: {}
drainSeconds: 30

# A group autoscales when maxReplicas is above replicas. `gpus` is each replica's share of one GPU:
# a pod asks for one GPU, and holds as many replicas as fit. A role with a share never falls back to the CPU.
gateway:
  replicas: 1
  maxReplicas: 0
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
target:
  replicas: 1
  maxReplicas: 0
  gpus: 1
  tensorParallel: 1  # ranks in each replica's pod, with a whole GPU each
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {memory: 16Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
draft:
  replicas: 1
  maxReplicas: 0
  gpus: 1
  resources:
    requests: {cpu: "2", memory: 6Gi}
    limits: {memory: 6Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
trainer:
  gpus: 1
  resources:
    requests: {cpu: "2", memory: 10Gi}
    limits: {memory: 10Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
head:
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # Serving goes on while the head restarts. Ray keeps its state in a Redis of its own.
  faultTolerance:
    enabled: false
    redisAddress: ""  # HOST:PORT, with secrets.headRedisPassword. Empty installs one.

gpuResource: nvidia.com/gpu
# For every Ray pod. Changing any of them starts a new Ray cluster beside the old one.
podAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
extraContainers: []
serviceAccountName: ""

secrets:
  # Your own Secret, in place of the values below. Its keys: api-key, admin-key, hub-token, kafka-password,
  # redis-url and head-redis-password. The first two are required.
  existingSecret: ""
  apiKey: ""  # empty: a random one, kept across upgrades
  adminKey: ""  # the same
  hubToken: ""
  kafkaPassword: ""
  redisUrl: ""
  headRedisPassword: ""
  keysFileSecret: ""  # a Secret whose keys.yaml lists tenants. Only those that opt in are then logged.
  rayTokenSecret: ""  # a Secret with auth_token. Empty: KubeRay makes one.

modelCache:
  # Off, each pod downloads what it needs when it starts.
  persistent: false
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 50Gi
  # A Job fills the persistent cache, and the Ray pods wait for it and never call the hub.
  prefetch: false
  hubEndpoint: ""  # a mirror of the hub

checkpoints:
  url: ""  # s3://..., gs://..., with credentials in extraEnv or the service account. Empty: a shared volume.
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 20Gi

# Each pod's own disk.
storage:
  logFileMiB: 32
  logBackups: 2
  logs: 4Gi
  state: 10Gi  # the trainer's replay buffer, and drafts on their way in and out

kafka:
  servers: ""  # HOST:PORT,... Empty installs a single node, which is for trials: no TLS, no login, no replication.
  topic: outrider-queries
  tls: false
  caSecret: ""  # a Secret with ca.crt
  clientSecret: ""  # a Secret with tls-combined.pem: a client certificate and its key
  sasl: ""  # PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512, with secrets.kafkaPassword
  username: ""
  image: apache/kafka:4.3.2
  storageClass: ""
  size: 10Gi
redis:
  external: false  # true: secrets.redisUrl. false installs a single node.
  image: redis:8.2
  storageClass: ""
  size: 1Gi

disruptionBudget:
  enabled: true
networkPolicy:
  enabled: true
  # Who may reach the API's port, as NetworkPolicy peers. Empty: anyone. Include Prometheus and the ingress controller.
  apiFrom: []
  operatorFrom:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}
ingress:
  # It routes /v1 and /health alone.
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""  # required, unless allowPlainHttp
  allowPlainHttp: false  # for where TLS ends in front of the ingress; otherwise keys and prompts travel in the clear
  annotations: {}
retraining:
  # Beside the jobs that traffic starts.
  enabled: false
  schedule: "0 3 * * *"
monitoring:
  # The first two need the Prometheus operator.
  podMonitor: false
  alerts: false
  dashboards: false  # ConfigMaps for Grafana's sidecar
  labels: {}  # kube-prometheus-stack wants {release: ITS_RELEASE}
