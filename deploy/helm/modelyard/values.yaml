# What runs the models: `deployment` for plain Deployments, or `kserve` for InferenceServices.
serving: kserve

image:
  # Where you pushed the two targets of deploy/Dockerfile, as TAG and TAG-torch.
  repository: modelyard
  # Empty means the chart's appVersion. Quote a tag like "1.10", which YAML would read as 1.1.
  tag: ""
  # Each pins one image, as sha256:….
  digest: ""
  torchDigest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. They serve NATS and the models' pods too.
  pullSecrets: []

# The name of a Secret that you make, with these keys:
#   admin-key    the gateway's first admin key
#   nats-token   the token of the trial NATS, or of yours; or nats-user and nats-password
#   hf-token     optional: a Hugging Face token, for the quantizer and the scorer
secretName: modelyard

# Any setting of docs/settings.md, for every service.
settings:
  max_services: 8
  gpu_memory: 24GB

s3:
  bucket: modelyard
  prefix: modelyard
  # Empty means AWS.
  endpoint: ""
  region: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Leave it empty where the
  # ServiceAccounts have roles. `s3SecretName` gives one service keys of its own.
  secretName: modelyard-s3

# The models' pods.
models:
  # Empty means the release's. A namespace of their own keeps them from modelyard's Secrets.
  namespace: ""
  # The Secret in that namespace from which the pods take their S3 keys. Empty means s3.secretName.
  s3SecretName: ""
  serviceAccountAnnotations: {}

nats:
  # Yours, with commas between servers. Empty starts the single server of `trial`.
  url: ""
  # How many of its servers keep each stream.
  replicas: 1
  # A Secret with the key user.creds.
  credentialsSecretName: ""
  # A Secret with ca.crt, and with tls.crt and tls.key if `clientCertificate` is set.
  tlsSecretName: ""
  clientCertificate: false
  trial:
    image: nats:2.10.27-alpine
    storage: 10Gi
    storageClassName: ""
    resources:
      requests: {cpu: 100m, memory: 256Mi}
      limits: {memory: 1Gi}

gateway:
  type: ClusterIP
  port: 8080
  annotations: {}

# Brings the gateway to https://HOST.
ingress:
  enabled: false
  host: ""
  className: ""
  # False only where something in front of the Ingress ends TLS.
  tls: true
  # The Secret with the certificate. Empty means RELEASE-tls, as in modelyard-tls.
  tlsSecretName: ""
  # Uploads are large, replies are streamed, and a chat may wait ten minutes for its model to wake.
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "900"

# Shuts every port but the gateway's to other pods. The lists hold NetworkPolicy peers.
networkPolicy:
  enabled: false
  # Who may call records' endpoints and the models' pods, which ask for no key.
  endpointClients: []
  # Who may connect to the trial NATS.
  natsClients: []
  # Who may read the services' metrics, and the trial NATS's monitoring.
  monitoring:
    - namespaceSelector:
        matchExpressions:
          - {key: kubernetes.io/metadata.name, operator: In, values: [monitoring, keda]}

# A drained node takes one replica of a service at a time.
disruptionBudgets: true

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # For all three, such as the `release` by which kube-prometheus-stack selects.
  labels: {}

# Copies all that NATS holds to S3. Its pod, and that of `restore`, take the keys of `defaults`.
backup:
  enabled: false
  schedule: 17 3 * * *
  # A folder at s3.endpoint, as s3://BUCKET/FOLDER. Empty means `backups` under s3.prefix.
  url: ""
  # How many of the newest to keep.
  keep: 14
  disk: 10Gi

restore:
  # A backup in S3, or a folder of them for its newest. While this is set, no service runs.
  from: ""
  # First delete what this NATS holds of modelyard's.
  replace: false

# Scales each service that has `maxReplicas` on the events that wait for it. Needs KEDA.
keda:
  enabled: false
  # HOST:PORT of your NATS's monitoring. Empty means the trial server's. For a NATS cluster, HOST
  # is its headless Service, since KEDA asks each server at POD.HOST.
  monitoringEndpoint: ""
  account: $G

# What a service has unless its entry in `services` says otherwise.
defaults:
  replicas: 1
  # How long a stopping replica lets its jobs run before it hands them to another.
  graceSeconds: 20
  # A service with GPUs also tolerates the taint of GPU nodes.
  gpus: 0
  # The limit of /data, which holds scratch files and caches.
  disk: 1Gi
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  settings: {}
  # More variables, as in a pod. A service's own are added to these, and win by name.
  env: []
  s3SecretName: ""
  serviceAccountAnnotations: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

services:
  manager: {}
  quantizer:
    # A GPU shortens calibration, LoRA merges and `verify`, but not plain rounding. Add `gpus: 1`.
    # The setting `quantize_device: cuda` implies that.
    disk: 100Gi
    # Most models finish in this time. Any other goes on from its last stored shard.
    graceSeconds: 300
    resources:
      requests: {cpu: "2", memory: 4Gi}
      limits: {memory: 32Gi}
    maxReplicas: 4
    eventsPerReplica: 1
  deployer:
    # It only waits, which the next replica can do as well.
    graceSeconds: 2
  checker:
    graceSeconds: 60
    resources:
      requests: {cpu: "1", memory: 512Mi}
      limits: {memory: 4Gi}
    maxReplicas: 4
    eventsPerReplica: 4
  scorer:
    disk: 30Gi
    graceSeconds: 60
    resources:
      requests: {cpu: "2", memory: 4Gi}
      limits: {memory: 16Gi}
    maxReplicas: 4
    eventsPerReplica: 4
  deleter: {}
  gateway:
    # A chat that is open when its replica stops has this long to end.
    graceSeconds: 30
    resources:
      requests: {cpu: 500m, memory: 1Gi}
      limits: {memory: 8Gi}
