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
  # A redis:// URL. Without it, contexts are in the memory of Ray's head, and end with it.
  contextStore: {name: "", key: url}
  # A redis:// URL for the state of Ray's head, so that streams survive its restart.
  headRedis: {name: "", key: url}

# Host names at which clients call, beside the Service's own and ingress.host: that of a load
# balancer, say, or *.svc.my.domain. With secrets.apiKeys and an empty list, any name is answered.
allowedHosts: []
# Origins of the web pages that may call, such as https://app.example.com.
allowedOrigins: []

# Seconds that running requests get to finish when a pod is told to stop.
drainTimeout: 30
logFormat: json

# For router and worker pods. Arguments are the flags in extra-flags.txt: --cache-tokens=100000.
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

head:
  resources:
    # It also holds contexts and stored responses, up to --context-memory and --response-memory.
    requests: {cpu: 250m, memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

router:
  # With KubeRay there is one router pod, whatever this says.
  replicas: 2
  resources:
    requests: {cpu: 1, memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

worker:
  # Copies of the model, one to a pod. With KubeRay, the fewest.
  replicas: 1
  tensorParallel: 1
  pipelineParallel: 1
  gpu:
    # A pod gets tensorParallel x pipelineParallel GPUs. If false, it runs on the CPU.
    enabled: true
    resource: nvidia.com/gpu
    # How many layers are on the GPU, or auto; the rest run on the pod's CPUs. If empty: all, or auto
    # where they do not fit. Add what `instep plan` shows in host memory to the memory request.
    layers: null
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

# Pods that read long prompts and hand the pages to the workers. They are worker pods in all but
# what is set here: each key that is not empty replaces the whole of worker's.
prefill:
  replicas: 0
  # A prompt goes to them if more of its tokens than this are not cached. 1024 if empty.
  threshold: null
  tensorParallel: null
  pipelineParallel: null
  sharedMemory: null
  resources: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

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

# ConfigMaps for Grafana's sidecar. One release's dashboards show every release.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
