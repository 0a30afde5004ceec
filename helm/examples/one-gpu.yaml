# One GPU in all: the draft model runs inside the verifier. An upgrade needs a second GPU for a while.
model:
  name: Qwen/Qwen3-8B
router:
  replicas: 1
verifier:
  args: [--draft=Qwen/Qwen3-0.6B]
  resources:
    requests: {cpu: 4, memory: 24Gi}
autoscaling:
  mode: "off"
