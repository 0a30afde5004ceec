# A mixture of experts of 61 GB on one GPU of 24 GB. Its experts wait in the pod's memory, and the GPU caches the busy ones.
model:
  name: Qwen/Qwen3-30B-A3B
router:
  replicas: 1
verifier:
  expertCache: 0.2
  resources:
    requests: {cpu: 4, memory: 80Gi}
autoscaling:
  mode: "off"
