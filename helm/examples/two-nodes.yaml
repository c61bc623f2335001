# A 235B model on two nodes of eight GPUs, joined by InfiniBand. Needs the LeaderWorkerSet operator
# and an RDMA device plugin. Use the image built with DEVICE=cuda. The claim must exist.
model:
  name: Qwen/Qwen3-235B-A22B

modelCache:
  # ReadWriteMany, since pods on several nodes mount it.
  persistentVolumeClaim: {claimName: models}

worker:
  nodes: 2
  tensorParallel: 8
  pipelineParallel: 2
  rdma: {resource: rdma/hca}
  sharedMemory: 16Gi
  startupTimeout: 3600
  # An upgrade would otherwise need two more nodes.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  resources:
    requests: {cpu: 32, memory: 256Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
