# One node with about 8 cores and 32 GiB, and no GPU. Kafka and Redis come with the chart.
target:
  gpus: 0
  resources:
    requests: {cpu: "2", memory: 10Gi}
    limits: {cpu: "4", memory: 10Gi}
trainer:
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
  accessMode: ReadWriteOnce  # the chart then keeps every Ray pod on one node
