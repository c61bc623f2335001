# Four copies of a 32B model on two 80 GB GPUs each, with keys, your own Redis and monitoring.
# Use the image built with DEVICE=cuda. The claim and the Secrets must exist.
model:
  name: Qwen/Qwen3-32B

draft:
  source: ngram

modelCache:
  # ReadWriteMany, since pods on several nodes mount it.
  persistentVolumeClaim: {claimName: models}

secrets:
  hubToken: {name: hub-token}
  apiKeys: {name: api-keys}
  adminKey: {name: admin-key}
  rayToken: {name: ray-token}
  contextStore: {name: redis}
  headRedis: {name: redis}

drainTimeout: 120

worker:
  replicas: 4
  tensorParallel: 2
  sharedMemory: 8Gi
  # An upgrade needs two more GPUs while it lasts. With exactly eight, use:
  # rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  resources:
    requests: {cpu: 8, memory: 96Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

serviceMonitor:
  enabled: true
prometheusRule:
  enabled: true
dashboards:
  enabled: true
