# These defaults run on CPUs. Add `-f values-gpu.yaml` for GPUs.

image:
  repository: shardline  # build the Dockerfile and push it where your nodes can pull it
  tag: ""  # the chart's appVersion if empty
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The models to serve, by name. Each value is a rollout file without its `name`. `helm upgrade` applies a
# change to the running cluster, and fails if the new revision is refused or rolled back.
rollouts: {}
#  chat:
#    model: HuggingFaceTB/SmolLM2-360M-Instruct
#    weights: q8_0
rolloutTimeoutSeconds: 3600

keys:
  # A Secret with `api-key` and `admin-key`. If empty, the chart makes one with random keys and keeps it.
  existingSecret: ""
  # A Secret with `token`, for gated Hugging Face models.
  huggingFaceSecret: ""

tls:
  # A kubernetes.io/tls Secret with `ca.crt` too. Its names must include RELEASE-admin, which upgrades use.
  existingSecret: ""

service:
  type: ClusterIP
  grpcPort: 50051
  httpPort: 8000
  annotations: {}

drainSeconds: 30  # how long running requests may take when the head pod is stopped

# The head runs Ray's head, the gateway and the controller, and no stage.
head:
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

workers:
  replicas: 1
  maxReplicas: 1  # above `replicas`, Ray's autoscaler adds pods when rollouts need them
  resources:
    requests: {cpu: "4", memory: 8Gi}
    limits: {cpu: "4", memory: 8Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""

# Downloaded models and compiled kernels. Each pod has its own unless a ReadWriteMany claim is named.
modelCache:
  existingClaim: ""
  sizeLimit: 100Gi

# The controller's revisions and history.
state:
  existingClaim: ""
  storageClass: ""
  size: 1Gi

env: []  # for every Ray container, such as [{name: HF_HUB_OFFLINE, value: "1"}]

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# Ray's ports and the stage links are open only between this release's pods.
networkPolicy:
  enabled: true
  clients: []  # NetworkPolicy peers that may reach gRPC and HTTP; anyone if empty

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
