# An 8B target and the trainer on a pool of 80 GB GPUs, and the drafts on a pool of 24 GB ones, with your own Kafka,
# Redis and bucket. It has never run on a GPU. docs/kubernetes.md says when a split draft pays.
# First make the Secret: see secrets.existingSecret in ../values.yaml.
model:
  target: meta-llama/Llama-3.1-8B-Instruct
  draft: meta-llama/Llama-3.2-1B-Instruct
placement: split
options:
  max_model_len: 16384
  draft_kv_cache_gb: 6  # two drafts share a 24 GB GPU
secrets:
  existingSecret: outrider-credentials

gateway:
  replicas: 2
  maxReplicas: 4
target:
  replicas: 2
  maxReplicas: 8
  resources:
    requests: {cpu: "8", memory: 48Gi}
    limits: {memory: 48Gi}
  nodeSelector: {pool: large-gpus}
  tolerations: &gpu [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
draft:
  replicas: 2
  maxReplicas: 4
  gpus: 0.5
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {memory: 16Gi}
  nodeSelector: {pool: small-gpus}
  tolerations: *gpu
trainer:
  gpus: 1
  resources:
    requests: {cpu: "4", memory: 40Gi}
    limits: {memory: 40Gi}
  nodeSelector: {pool: large-gpus}  # a job on this draft may take 31.6 GiB of its GPU
  tolerations: *gpu
head:
  faultTolerance: {enabled: true}

modelCache: {persistent: true, prefetch: true, size: 100Gi}
checkpoints: {url: "s3://my-bucket/outrider"}
storage: {state: 30Gi}
kafka:
  servers: kafka.data.svc:9093
  tls: true
  sasl: SCRAM-SHA-512
  username: outrider
redis: {external: true}

ingress: {enabled: true, host: llm.example.com, tlsSecret: llm-tls}
retraining: {enabled: true}
monitoring:
  podMonitor: true
  alerts: true
  dashboards: true
  labels: {release: kube-prometheus-stack}
