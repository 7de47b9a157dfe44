# One node with eight GPUs of 80 GB: four for a 70B target, and one each for a 1B draft and the trainer.
# The KV cache holds about 460,000 tokens. That is calculated: this has never run on a GPU.
# docs/kubernetes.md lists what else fits.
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
