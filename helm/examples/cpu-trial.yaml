# A small model on CPUs, with no keys: to try the chart on a cluster such as kind.
# Use the image built with DEVICE=cpu.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

# It needs no storage class.
valkey:
  persistence: {enabled: false}
  contextMemory: 128Mi
  resources:
    requests: {cpu: 50m, memory: 192Mi}

head:
  resources:
    requests: {cpu: 100m, memory: 512Mi}

router:
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 1Gi}

worker:
  gpu:
    enabled: false
  sharedMemory: 256Mi
  # The limits set the number of threads and the size of the cache.
  resources:
    requests: {cpu: 500m, memory: 3Gi}
    limits: {cpu: 2, memory: 3Gi}
