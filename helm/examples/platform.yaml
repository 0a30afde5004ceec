# On a shared cluster: behind an Ingress, with weights and adapters from volumes, and certificates from cert-manager.
fullnameOverride: support
commonLabels:
  team: support
model:
  name: /weights/Qwen3-8B
  servedName: support
  volume:
    persistentVolumeClaim: {claimName: weights}
lora:
  volume:
    persistentVolumeClaim: {claimName: adapters}
  adapters:
    billing: /adapters/billing
    returns: /adapters/returns
podTlsSecret: support-pods
router:
  args: [--max-model-len=16384]
verifier:
  minReplicas: 2
  disruptionBudget: {minAvailable: 1}
ingress:
  enabled: true
  className: nginx
  host: llm.example.com
  grpcHost: grpc.llm.example.com
  tlsSecret: llm-example-com
networkPolicy:
  proxies:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: ingress-nginx}
extraObjects:
  - apiVersion: cert-manager.io/v1
    kind: Certificate
    metadata: {name: support-pods}
    spec:
      secretName: support-pods
      dnsNames: [foredraft-pod]
      usages: [digital signature, key encipherment, server auth, client auth]
      # An authority for this release alone: pods trust whatever it signs.
      issuerRef: {kind: Issuer, name: support-pods}
