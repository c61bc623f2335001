# A chat model on two to eight GPUs and an embedder on one or two, as load demands, behind a Gateway.
# Needs KEDA, the Prometheus Operator and the Gateway API. Use the image built with DEVICE=cuda.
model:
  name: Qwen/Qwen3-8B

worker:
  replicas: 2
  maxReplicas: 8
  resources:
    requests: {cpu: 4, memory: 32Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  topologySpreadConstraints:
    - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}

extraModels:
  embedder:
    model: {name: Qwen/Qwen3-Embedding-0.6B}
    worker: {replicas: 1, maxReplicas: 2}

secrets:
  apiKeys: {name: api-keys}

autoscaling:
  enabled: true

gateway:
  enabled: true
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [llm.example.com]
  grpcHostnames: [grpc.llm.example.com]
