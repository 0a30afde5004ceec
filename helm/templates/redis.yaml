{{- define "foredraft.redisParts" -}}
{{- $memory := int .Values.redis.maxMemoryMiB -}}
image: {{ quote .Values.redis.image }}
args:
  - redis-server
  - --bind
  - $(POD_IP)
  - --requirepass
  - $(REDIS_PASSWORD)
  - --maxmemory
  - {{ $memory }}mb
  - --maxmemory-policy
  - allkeys-lru
  # It is a cache, so nothing is written to disk.
  - --save
  - ""
env:
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - name: REDIS_PASSWORD
    valueFrom: {secretKeyRef: {name: {{ include "foredraft.secret" . | quote }}, key: redis-password}}
{{- if not .Values.redis.resources }}
# With room for fragmentation and for clients' buffers.
resources:
  requests: {cpu: 250m}
  limits: {memory: {{ add $memory (div $memory 4) 256 }}Mi}
{{- end }}
container:
  ports:
    - {name: redis, containerPort: 6379, protocol: TCP}
  readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 2, timeoutSeconds: 5}
  livenessProbe: {tcpSocket: {port: 6379}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
{{- end }}

{{- if not (or .Values.redis.url .Values.redis.urlSecret) }}
{{- $id := list . "redis" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "foredraft.metadata" $id | nindent 2 }}
spec:
  replicas: 1
  # Two at once would split the cache. Pods go on without it meanwhile.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "foredraft.selector" $id | nindent 6 }}
  template:
    {{- include "foredraft.podOf" (list
      (dict "root" . "component" "redis" "values" .Values.redis)
      (include "foredraft.redisParts" . | fromYaml)) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "foredraft.metadata" $id | nindent 2 }}
spec:
  selector: {{- include "foredraft.selector" $id | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis, protocol: TCP}
{{- end }}
