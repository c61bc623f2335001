# One to eight copies of a model on one GPU each, as load demands. Needs the KubeRay operator.
# Use the image built with DEVICE=cuda.
model:
  name: Qwen/Qwen3-8B

kuberay:
  enabled: true
  maxWorkers: 8

worker:
  replicas: 1
  resources:
    requests: {cpu: 4, memory: 32Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
