# One node with about 8 cores and 32 GiB, and no GPU. Kafka and Redis come with the chart.
target:
  gpus: 0
  resources:
    requests: {cpu: "2", memory: 10Gi}
    limits: {cpu: "4", memory: 10Gi}
draft:
  gpus: 0
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {cpu: "2", memory: 4Gi}
trainer:
  gpus: 0
  resources:
    requests: {cpu: "1", memory: 9Gi}
    limits: {cpu: "2", memory: 9Gi}
gateway:
  resources:
    requests: {cpu: 500m}
head:
  resources:
    requests: {cpu: 500m}
checkpoints:
  accessMode: ReadWriteOnce  # enough while every pod is on one node
