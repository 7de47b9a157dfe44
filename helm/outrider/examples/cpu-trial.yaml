# One node with about 8 cores and 32 GiB, and no GPU. Kafka and Redis come with the chart.
# With Ray's autoscaler and the KubeRay operator it requests 26.4 GiB, of the 28.3 that such a node gives to pods.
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
    requests: {cpu: 500m, memory: 3Gi}
    limits: {memory: 3Gi}
checkpoints:
  accessMode: ReadWriteOnce  # the chart then keeps the pods that mount it on one node
