# A 70B target on four 80 GB GPUs of one node, with a 1B draft and the trainer on a GPU each. docs/gpu.md has the sizes.
# Add --set secrets.hubToken=..., and the production settings of gpu-cluster.yaml.
model:
  target: meta-llama/Llama-3.3-70B-Instruct
  draft: meta-llama/Llama-3.2-1B-Instruct
placement: split
options:
  max_model_len: 32768
target:
  tensorParallel: 4
  resources:
    requests: {cpu: "16", memory: 96Gi}
    limits: {memory: 96Gi}
  tolerations: &gpu [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
draft:
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {memory: 16Gi}
  tolerations: *gpu
trainer:
  gpus: 1
  resources:
    requests: {cpu: "4", memory: 40Gi}
    limits: {memory: 40Gi}
  tolerations: *gpu
modelCache: {persistent: true, prefetch: true, size: 200Gi}
checkpoints: {size: 50Gi}
storage: {state: 30Gi}
