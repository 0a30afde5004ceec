# docs/kubernetes.md and docs/ingress.md explain these. values.schema.json refuses any other.

# Objects' names begin with RELEASE, or RELEASE-nameOverride, or fullnameOverride. Choose it at install: a change
# replaces every object, and so makes new secrets.
nameOverride: ""
fullnameOverride: ""
# For every object and pod. They enter no selector.
commonLabels: {}

model:
  # Required: a Hugging Face name, or a folder under /weights or /models.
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
  # A volume source with models that you put there, such as {persistentVolumeClaim: {claimName: weights}}.
  # It is mounted read-only at /weights.
  volume: {}
  # A writable volume source for downloads, mounted at /models.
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
  # Whether an MTP head inside the checkpoint may draft.
  mtp: true

draftModel:
  # A small model, DFlash, EAGLE-3 or Gemma 4's assistant. The served model's own name stands for its MTP head.
  # Without one there are no drafters, and verifiers draft by lookup, and with the MTP head if there is one.
  name: ""
  revision: ""
  # remote: in a pool of drafters. colocated: inside each verifier, where an assistant runs in any case.
  placement: remote
  # With false, verifiers are not told of a remote one, so a change of it restarts none. Only an ordinary small
  # model works that way.
  restartsVerifiers: true

lora:
  # By the name that requests give as `model`: a Hugging Face name, or a folder such as /adapters/sql.
  adapters: {}
  # A volume source, mounted read-only at /adapters on routers, verifiers and prefill pods.
  volume: {}
  # Where an admin may load more adapters from. Default: /adapters, if there is a volume.
  folder: ""
  # The adapters that a verifier holds at once. Default: 8 with any of the above, and otherwise LoRA is off.
  # maxLoras: 8
  maxRank: 64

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
# Allows `insecure` together with an Ingress, a Gateway, a LoadBalancer or a NodePort.
exposeWithoutKeys: false
# A Secret of type kubernetes.io/tls, for the routers' two ports.
tlsSecret: ""
# For mutual TLS between pods: a Secret with tls.crt, tls.key and ca.crt. The certificate names `foredraft-pod`,
# and is for both servers and clients.
podTlsSecret: ""
# The longest that a pod waits for its streams before it ends.
drainSeconds: 600
# For every container that runs Foredraft.
env: []
envFrom: []
# Of every pod. Where the platform assigns ids, set these to null.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001

# `router`, `verifier`, `prefill`, `drafter`, `autoscaling` and `redis` also take: args (more flags), env, envFrom,
# resources, nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName, schedulerName,
# runtimeClassName, serviceAccountName, initContainers, podAnnotations, podLabels, volumes and volumeMounts.
# The first four take a disruptionBudget: {maxUnavailable: 1} by default, {minAvailable: 50%} or {enabled: false}.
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
    # Who may call a LoadBalancer, as CIDRs. The NetworkPolicy admits them too.
    loadBalancerSourceRanges: []
    # Cluster or Local. Default: Local with source ranges, since it keeps the client's address.
    externalTrafficPolicy: ""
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
  # The share of a model's experts to keep on the device, from 0 to 1. It never changes the text. `auto` keeps all that
  # fit. The rest wait in the pod's memory with `cuda`, and in its /tmp with `cpu`.
  expertCache: auto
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

ingress:
  enabled: false
  className: ""
  # Required: the name for the HTTP APIs.
  host: ""
  # Another name, for gRPC. Default: gRPC stays inside the cluster.
  grpcHost: ""
  # A Secret of type kubernetes.io/tls, with the controller's certificate for both names.
  tlsSecret: ""
  # A little over the routers' own limit for a request.
  timeoutSeconds: 3660
  # They add to and replace the chart's, which are for ingress-nginx.
  annotations: {}
  # For the gRPC Ingress alone.
  grpcAnnotations: {}

# Routes for a Gateway that you already have.
gateway:
  enabled: false
  # Required, such as [{name: public, namespace: gateways, sectionName: https}].
  parentRefs: []
  # These three are as for `ingress`.
  host: ""
  grpcHost: ""
  timeoutSeconds: 3660
  # To share `host` with other releases: take only requests in which this header names one of this release's models,
  modelHeader: ""
  # or only those under this path, such as /code.
  pathPrefix: ""
  # Required with `tlsSecret`: a ConfigMap whose key `ca.crt` is the authority of the routers' certificate.
  caConfigMap: ""
  annotations: {}

networkPolicy:
  enabled: true
  # Who may call routers, as NetworkPolicy peers. Default: this namespace.
  clients:
    - podSelector: {}
  # Where the Ingress controller or the Gateway calls from, if one is enabled. Default: any pod in the cluster.
  proxies: []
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

# More objects for the release. An object is installed as it is, with commonLabels. A string is a Helm template.
extraObjects: []
