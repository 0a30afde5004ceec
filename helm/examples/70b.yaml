# A 70B model on four H100s for each verifier, with drafters on L4s.
model:
  name: meta-llama/Llama-3.3-70B-Instruct
  servedName: chat
  tokenSecret: hugging-face
  cache:
    persistentVolumeClaim: {claimName: models}
  loadSeconds: 3600
draftModel:
  name: meta-llama/Llama-3.2-1B-Instruct
verifier:
  tensorParallel: 4
  minReplicas: 2
  maxReplicas: 16
  sharedMemory: 16Gi
  nodeSelector:
    nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
  tolerations: &gpu
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 16, memory: 192Gi}
drafter:
  maxReplicas: 32
  nodeSelector:
    nvidia.com/gpu.product: NVIDIA-L4
  tolerations: *gpu
  resources:
    requests: {cpu: 3, memory: 12Gi}
redis:
  maxMemoryMiB: 65536
networkPolicy:
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
monitoring:
  serviceMonitor: true
  alerts: true
  dashboard: true
