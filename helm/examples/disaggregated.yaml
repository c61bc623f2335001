# A 32B model for agents' long prompts: one prefill worker on four GPUs feeds two workers on two
# GPUs each, and evicted pages go to host memory and a shared volume.
# Use the image built with DEVICE=cuda. The claims and the Secret must exist.
model:
  name: Qwen/Qwen3-32B

modelCache:
  persistentVolumeClaim: {claimName: models}

secrets:
  apiKeys: {name: api-keys}

kvCache:
  hostMemory: 64Gi
  disk:
    # ReadWriteMany, with working file locks. Prompts can be recovered from what it holds.
    volume:
      persistentVolumeClaim: {claimName: kv-cache}
    size: 900Gi

worker:
  replicas: 2
  tensorParallel: 2
  sharedMemory: 8Gi
  resources:
    requests: {cpu: 8, memory: 160Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

prefill:
  replicas: 1
  tensorParallel: 4
  resources:
    requests: {cpu: 16, memory: 192Gi}
