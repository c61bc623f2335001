image:
  # Required. Build the image from the project's Dockerfile, and push it where your nodes can pull.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of existing Secrets.
  pullSecrets: []

# Each means what the flag of `instep serve` means. An empty one is left to the flag's default.
model:
  # Required. A name on the hub, or a path in modelCache or in one of extraVolumes.
  name: ""
  # Pin a commit, or pods that start on different days may load different weights.
  revision: ""
  servedName: ""
  dtype: ""
  quantize: ""
  maxContext: null

draft:
  # ngram, mtp, a name on the hub or a path.
  source: ""
  # A fixed depth. It adapts if empty.
  tokens: null

# LoRA adapters, as NAME: SOURCE. A source is a name on the hub, or a path in a volume.
adapters: {}

# More models behind the same routers, each with pods of its own. The key names those pods.
#   coder:
#     model: {name: Qwen/Qwen3-Coder-30B-A3B-Instruct}
#     worker: {replicas: 2, tensorParallel: 2}
# An entry may have model, draft, adapters, prefill, worker and extraArgs. Of the top-level
# values it inherits worker, key by key, and extraArgs.
extraModels: {}

# Another version beside the one above, with a router and workers of its own. What is empty is as above.
canary:
  # Its worker pods. With 0 there is no canary.
  replicas: 0
  # Its share of the requests.
  share: 0.1
  image: {tag: ""}
  model: {name: "", revision: "", dtype: "", quantize: ""}
  extraArgs: []

# The volume at /models (HF_HOME) in router and worker pods, such as
# `persistentVolumeClaim: {claimName: models}`. If empty, each pod downloads into an emptyDir.
modelCache: {}

# Where worker and prefill pods keep the pages that their KV caches evict.
kvCache:
  # For each pod, such as 32Gi. Add it to the pod's memory request.
  hostMemory: ""
  disk:
    # The volume at /kv-cache, such as `persistentVolumeClaim: {claimName: kv-cache}`. If empty,
    # nothing is written. Prompts can be recovered from its files.
    volume: {}
    # The most that the volume holds, for all the pods that share it.
    size: 16Gi

# Secrets that exist in the release's namespace. One with no name is not used.
secrets:
  hubToken: {name: "", key: token}
  # Every entry of this Secret is an API key. Without it, the API is open.
  apiKeys: {name: ""}
  # Needed to drain or reset caches, except by port-forwarding to a release with no keys at all.
  adminKey: {name: "", key: key}
  # Of type kubernetes.io/tls, for HTTP and gRPC.
  tls: {name: ""}
  # Generated at the first install if it has no name.
  rayToken: {name: "", key: auth_token}
  # The password of the chart's Valkey, of letters and digits. Generated if it has no name.
  valkey: {name: "", key: password}
  # A redis:// URL for contexts and stored responses, in place of the chart's Valkey.
  contextStore: {name: "", key: url}
  # A redis:// URL for the state of Ray's head, in place of the chart's Valkey.
  headRedis: {name: "", key: url}

# Host names at which clients call, beside those of the Service and the routes: that of a load
# balancer, say, or *.svc.my.domain. With secrets.apiKeys and an empty list, any name is answered.
allowedHosts: []
# Origins of the web pages that may call, such as https://app.example.com.
allowedOrigins: []
# The page at /: a chat, and a live view of the workers.
ui: true

# Seconds that running requests get to finish when a pod is told to stop.
drainTimeout: 30
logFormat: json

# For router and worker pods. Arguments are the flags in extra-flags.txt: --cache-tokens=100000.
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# One pod that keeps the state of Ray's head, and contexts, so that no pod's loss is their end.
valkey:
  enabled: true
  image: docker.io/valkey/valkey:9.1.0
  # For contexts and stored responses together. The head's state has room apart from it.
  contextMemory: 1Gi
  persistence:
    # If false, the data is in an emptyDir, and losing this pod is an outage.
    enabled: true
    size: 8Gi
    # The cluster's default if empty.
    storageClass: ""
  # Of the server for contexts, and of that for the head.
  resources:
    requests: {cpu: 100m, memory: 1536Mi}
  headResources:
    requests: {cpu: 50m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  initContainers: []
  sidecars: []

head:
  resources:
    # With no Valkey or Redis, it also holds contexts and stored responses.
    requests: {cpu: 250m, memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  topologySpreadConstraints: []
  initContainers: []
  sidecars: []

router:
  # With KubeRay there is one router pod, whatever this says.
  replicas: 2
  resources:
    requests: {cpu: 1, memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  # One with no labelSelector spreads the role's own pods.
  topologySpreadConstraints:
    - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
  initContainers: []
  sidecars: []

worker:
  # Copies of the model. With autoscaling or KubeRay, the fewest.
  replicas: 1
  # With autoscaling: the most copies, and the requests, running or waiting, that call for one.
  maxReplicas: 4
  targetRequests: 32
  # The pods, each with an equal share of the GPUs, that hold one copy. More than 1 needs the
  # LeaderWorkerSet operator, and adds a pod with no GPU and these resources to supervise them.
  nodes: 1
  leaderResources:
    requests: {cpu: 250m, memory: 1Gi}
  tensorParallel: 1
  pipelineParallel: 1
  gpu:
    # A copy gets tensorParallel x pipelineParallel GPUs. If false, it runs on the CPU.
    enabled: true
    resource: nvidia.com/gpu
    # How many layers are on the GPU, or auto; the rest run on the pod's CPUs. If empty: all, or auto
    # where they do not fit. Add what `instep plan` shows in host memory to the memory request.
    layers: null
  rdma:
    # The device plugin's name for InfiniBand or RoCE cards, such as rdma/hca, and how many a pod gets.
    resource: ""
    count: 1
    # Adds IPC_LOCK, for runtimes that limit locked memory. It needs root, and a privileged namespace.
    ipcLock: false
  # The size of /dev/shm, through which ranks talk. What is used counts as the pod's memory.
  sharedMemory: 2Gi
  # Seconds to download and load the model, after which the pod is restarted.
  startupTimeout: 1800
  # A new pod is ready before an old one drains, which takes room for one more pod.
  # With no GPU to spare, set maxSurge to 0 and maxUnavailable to 1.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  runtimeClassName: ""
  resources:
    requests: {cpu: 4, memory: 16Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  topologySpreadConstraints: []
  initContainers: []
  sidecars: []

# Pods that read long prompts and hand the pages to the workers. They are worker pods in all but
# what is set here: each key that is not empty replaces the whole of worker's.
prefill:
  replicas: 0
  # A prompt goes to them if more of its tokens than this are not cached. 1024 if empty.
  threshold: null
  maxReplicas: null
  # With autoscaling: the prompts, being read or waiting, that call for one copy.
  targetRequests: 2
  nodes: null
  rdma: {}
  tensorParallel: null
  pipelineParallel: null
  sharedMemory: null
  resources: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  topologySpreadConstraints: []
  initContainers: []
  sidecars: []

# Scales each pool from its replicas to its maxReplicas. Needs KEDA, and Prometheus.
autoscaling:
  enabled: false
  # Workers are also added to keep the share of their KV caches that requests hold below this.
  targetCacheUsage: 0.8
  # Seconds for which load must stay high, or low.
  scaleUpDelay: 30
  scaleDownDelay: 300
  prometheus:
    # If empty: the Operator's Service in this namespace, and the release gets a ServiceMonitor.
    address: ""
    namespace: monitoring
    # For KEDA's Prometheus trigger: more metadata, such as authModes, and its credentials.
    metadata: {}
    authenticationRef: {}

# Needs the KubeRay operator, which then runs the head and the workers.
kuberay:
  enabled: false
  # The most copies of the model that load may call for.
  maxWorkers: 4
  # Seconds after which a pod with no worker on it is removed.
  idleTimeout: 60
  # The RayCluster's field of this name. It takes the place of secrets.headRedis.
  gcsFaultToleranceOptions: {}

# An existing one for router and worker pods. No token of it is mounted.
serviceAccountName: ""

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  # Or every start would walk the whole model cache.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

service:
  type: ClusterIP
  annotations: {}

disruptionBudget:
  # Evictions take one pod of each role at a time.
  enabled: true

networkPolicy:
  # Only the release's own pods reach Ray's ports.
  enabled: true
  # Peers that may reach HTTP and gRPC; anyone if empty. List Prometheus and the ingress too.
  clients: []

# For HTTP.
ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecretName: ""
  annotations: {}

# Routes of the Gateway API.
gateway:
  enabled: false
  # The Gateways, such as [{name: public, namespace: gateways}].
  parentRefs: []
  hostnames: []
  # With any, there is a GRPCRoute too. They must differ from hostnames.
  grpcHostnames: []
  annotations: {}

# Both need the Prometheus Operator. Their labels are for its selectors.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  # Required with secrets.tls: how Prometheus checks the routers' certificate.
  tlsConfig: {}
prometheusRule:
  enabled: false
  labels: {}
  # An alert fires when the 95th percentile stays above one of these for 10 minutes.
  firstTokenSeconds: 10
  betweenTokensSeconds: 0.25

# ConfigMaps for Grafana's sidecar. One release's dashboards show every release.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
