# docs/kubernetes.md explains these. values.schema.json refuses any other.

model:
  # Required: a Hugging Face name, or a folder under /models.
  name: ""
  # A branch, tag or commit. It is resolved to a commit once, for every pod of the release.
  revision: ""
  # The name in the APIs, or a list with the main one first. Default: `name`.
  # Set it, and a change of model does not concern clients.
  servedName: ""
  # auto: the sampling defaults are those of the model's generation_config.json. none: they are neutral.
  generationConfig: auto
  # A Secret whose key `token` is a Hugging Face token.
  tokenSecret: ""
  # A volume source, such as {persistentVolumeClaim: {claimName: models}}, mounted at /models.
  # Default: every pod downloads for itself.
  cache: {}
  # The longest that a pod may take to download and load.
  loadSeconds: 1800
  # These four save memory and change the text, so a change of one rolls out as a change of model does.
  # bfloat16, or int8 made at load time. A published quantised checkpoint needs no setting.
  weights: bfloat16
  # bfloat16 or int8.
  kvCacheDtype: bfloat16
  # The tokens of a request whose keys and values are kept: a multiple of 16. 0 keeps all.
  kvBudget: 0
  # The file from `foredraft calibrate` that chooses them, as verifiers see it, such as /models/statistics.safetensors.
  kvStatistics: ""

draftModel:
  # A small model, DFlash or EAGLE-3. Without one there are no drafters, and verifiers draft by lookup.
  name: ""
  revision: ""
  # remote: in a pool of drafters. colocated: inside each verifier.
  placement: remote
  # Of a remote one. ordinary: only drafters read it, so a change of it restarts no verifier.
  # auto: verifiers read it too, to keep the features that DFlash and EAGLE-3 need.
  kind: ordinary

image:
  repository: foredraft
  # Default: the chart's appVersion.
  tag: ""
  # Takes the tag's place.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# A Secret with the keys `cluster-secret` and, for the bundled Redis, `redis-password`. Default: made at install.
existingSecret: ""
# A Secret whose key `api-keys.toml` lists the tenants. Default: one key, made at install in RELEASE-api-key.
apiKeysSecret: ""
# Run with no API key, and no token between pods.
insecure: false
# A Secret of type kubernetes.io/tls, for the routers' two ports.
tlsSecret: ""
# The longest that a pod waits for its streams before it ends.
drainSeconds: 600
# For every container that runs Foredraft.
env: []
# Of every pod. Where the platform assigns ids, set these to null.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001

# `router`, `verifier`, `prefill`, `drafter`, `autoscaling` and `redis` also take: args (more flags), env,
# resources, nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName,
# runtimeClassName, podAnnotations, podLabels, volumes and volumeMounts.
# `replicas` holds while autoscaling.mode is off, and the minimum and maximum hold otherwise.
# Routers prefer different nodes, unless you give router.topologySpreadConstraints.
# On `cuda` a verifier requests 1 core and 4Gi, plus 2 cores and 8Gi for each GPU, and a drafter 2 cores and 8Gi.
# A request or limit of your own for `cpu` or `memory` replaces that one.

router:
  replicas: 2
  minReplicas: 2
  maxReplicas: 8
  # Clients reconnect this often, without harm to their streams, and so find new routers.
  maxConnectionAgeSeconds: 15
  service:
    type: ClusterIP
    annotations: {}
  resources:
    # A router cannot use much more than one core. Its HPA aims at 70% of this.
    requests: {cpu: 1, memory: 512Mi}

verifier:
  replicas: 1
  minReplicas: 1
  maxReplicas: 4
  device: cuda
  gpuResource: nvidia.com/gpu
  # Ranks of one verifier, and on `cuda` its GPUs.
  tensorParallel: 1
  sharedMemory: 8Gi

# Verifiers that only read long prompts. Their device and ranks are those of `verifier`, as is whatever is not set here.
prefill:
  enabled: false
  replicas: 1
  minReplicas: 1
  maxReplicas: 4

drafter:
  replicas: 1
  minReplicas: 0
  maxReplicas: 4
  device: cuda
  gpuResource: nvidia.com/gpu
  sharedMemory: 1Gi

autoscaling:
  # builtin, keda or off.
  mode: builtin
  # The latency targets: to the first token, and for each later one.
  firstTokenSeconds: 5
  tokenSeconds: 0.1
  # How long a pool must have been too large before it shrinks.
  scaleDownSeconds: 600
  # Where KEDA finds the metrics.
  prometheusUrl: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}

redis:
  # For an external Redis: its URL, or a Secret with the URL under the key `url`.
  url: ""
  urlSecret: ""
  # The rest is for the bundled one.
  image: redis:8.2.1
  maxMemoryMiB: 2048

networkPolicy:
  enabled: true
  # Who may call routers, as NetworkPolicy peers. Default: this namespace.
  clients:
    - podSelector: {}
  # Who else may reach the HTTP ports, for /metrics. On a router that port also serves the HTTP API.
  scrapers: []

monitoring:
  # The first two need the Prometheus operator, and the third Grafana's sidecar.
  serviceMonitor: false
  alerts: false
  dashboard: false
  # For all three.
  labels: {}
  # A Secret whose key `api-key` the ServiceMonitor sends to routers. Without one, tenants' tokens are summed.
  apiKeySecret: ""
