# No GPU. The tag is that of the image built with DEVICE=cpu.
model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
draftModel:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
image:
  tag: 0.1.0-cpu
verifier:
  device: cpu
  sharedMemory: 256Mi
  # A pod starts one thread for each core of its limit.
  resources:
    limits: {cpu: 4, memory: 10Gi}
drafter:
  device: cpu
  sharedMemory: 256Mi
  resources:
    limits: {cpu: 2, memory: 3Gi}
autoscaling:
  firstTokenSeconds: 10
  tokenSeconds: 0.25
