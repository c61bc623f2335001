# A 32B model in 8 bits on one 24 GB GPU, with the layers that do not fit on the pod's CPUs.
# Use the image built with DEVICE=cuda.
model:
  name: Qwen/Qwen3-32B
  quantize: q8_0
  maxContext: 8192

worker:
  gpu:
    layers: auto
  # An upgrade would otherwise need a second GPU.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  resources:
    # Memory: what `instep plan` shows in host memory, as much again as its cache, and the process.
    # The CPU's layers get a thread for each core of the limit.
    requests: {cpu: 16, memory: 32Gi}
    limits: {cpu: 16, memory: 32Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
