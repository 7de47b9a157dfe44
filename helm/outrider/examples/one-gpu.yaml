# One GPU of 24 GB, which holds a 4-bit 8B target, its draft, and about 46,000 tokens of KV cache.
# Those sizes are calculated: this has never run on a GPU. docs/kubernetes.md lists what else fits.
# The trainer runs in a pod of its own, on CPUs. Kafka and Redis come with the chart.
# The checkpoints need a ReadWriteMany storage class, or a bucket in checkpoints.url.
model:
  target: Qwen/Qwen3-8B-AWQ  # or a GGUF file, as Qwen/Qwen3-8B-GGUF:Q4_K_M, or Qwen/Qwen3-8B with quantize: int8
  draft: Qwen/Qwen3-0.6B
  name: assistant  # what clients ask for, whatever the target
options:
  max_model_len: 16384
target:
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
trainer:
  resources:
    requests: {cpu: "8", memory: 24Gi}
    limits: {memory: 24Gi}
storage: {state: 20Gi}
