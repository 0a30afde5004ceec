# One GPU in all: the draft model runs inside the verifier. An upgrade needs a second GPU for a while.
model:
  name: Qwen/Qwen3-8B
draftModel:
  name: Qwen/Qwen3-0.6B
  placement: colocated
router:
  replicas: 1
verifier:
  resources:
    requests: {cpu: 4, memory: 24Gi}
autoscaling:
  mode: "off"
