# Required: an image built from deploy/Containerfile.
image: ""
imagePullPolicy: IfNotPresent
# Names of Secrets, which must be in ate-system and in each namespace of workers.
imagePullSecrets: []

database:
  # The Secret in ate-system that holds PostgreSQL's URL. The server's certificate is verified, unless the
  # URL has another sslmode, such as ?sslmode=disable for a server with no TLS.
  secret: hibernal-database
  key: url
  # The key in that Secret of the server's CA, as PEM, if it is a private one.
  caKey: ""

storage:
  # Required: s3://BUCKET/PREFIX or gs://BUCKET/PREFIX.
  url: ""
  # A Secret in ate-system whose keys are environment variables, such as AWS_ACCESS_KEY_ID. The operator
  # copies it to each namespace of workers. Leave it empty for Workload Identity.
  secret: ""
  # For the service accounts of control and the workers, such as eks.amazonaws.com/role-arn.
  accountAnnotations: {}

# The Secret in ate-system with what `hibernal init` makes. The operator makes it if it is absent.
credentialsSecret: hibernal-credentials

# Actors get host names under this.
domain: ""
# A kubernetes.io/tls Secret in ate-system, for your own names of the API and the gateway.
tlsSecret: ""
# Preview gates to open, such as ExternalVolumes.
preview: []
logFormat: text

access:
  # RBAC subjects, such as {kind: Group, name: platform}, for whom `kubectl ate` acts as a global owner.
  admins: []
  # Those who may reach the API through Kubernetes, with a token of their own.
  # They can forward a port to any Pod in this namespace, so run nothing else in it.
  users: []
  # More user ids that are always global owners, such as system:serviceaccount:apps:backend.
  owners: []
  # The contents of --authentication-config.
  authenticationConfig: {}
  # The contents of --credential-config.
  credentialConfig: {}
  # The namespaces whose Secrets control may read, for the credentialConfig to grant.
  secretNamespaces: []

# Each of the next three also takes args, env, volumes, volumeMounts, podAnnotations, nodeSelector,
# tolerations and priorityClassName.
control:
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  service: {type: ClusterIP, annotations: {}}

gateway:
  replicas: 2
  # Where users reach it.
  url: https://atenet-router.ate-system.svc
  resources:
    requests: {cpu: 250m, memory: 128Mi}
  service: {type: ClusterIP, annotations: {}}

operator:
  replicas: 2
  resources:
    requests: {cpu: 20m, memory: 64Mi}

# How long a control or gateway Pod that is to stop goes on serving, while load balancers drop it.
shutdownDelaySeconds: 5

# Whoever can make a pool or a Pod in one of these namespaces is root on its Nodes, and is given actors' keys.
workers:
  # The chart makes this one.
  namespace: ate-workers
  # These must exist, and allow privileged Pods.
  otherNamespaces: []
  # The chart makes these service accounts in each, and only they may join.
  accounts: [ateworker]
  # More for every worker Pod.
  args: []
  env: []
  volumes: []
  volumeMounts: []

# A WorkerPool named default, in workers.namespace.
pool:
  enabled: false
  replicas: 2
  labels: {}
  template:
    resources:
      limits: {cpu: "2", memory: 8Gi}
      # Each of a worker's two caches takes up to an eighth.
      requests: {ephemeral-storage: 12Gi}
