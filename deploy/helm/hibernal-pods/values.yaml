# Required: an image built from deploy/Containerfile.
image: ""
imagePullPolicy: IfNotPresent
# Names of Secrets in the release's namespace.
imagePullSecrets: []
logFormat: text

# What the names of the cluster's Services end in.
clusterDomain: cluster.local

# Who may reach every Sandbox through the router with no token: nobody, port-forward or everyone.
routerOpenTo: nobody
# A kubernetes.io/tls Secret. With it, the router serves TLS on port 8443 too.
tlsSecret: ""
# How long a router goes on serving once told to stop, until its Service has dropped it.
shutdownDelaySeconds: 5

router:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}

# It and the router also take args, env, volumes, volumeMounts, podAnnotations, nodeSelector,
# tolerations and priorityClassName.
operator:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}

# GKE's Pod snapshots, served by an agent on each gVisor node. Leave it off on GKE. See docs/pod-snapshots.md.
# It also takes args, env, volumes, volumeMounts, nodeSelector and tolerations.
podSnapshots:
  enabled: false
  # The chart makes it, open to privileged Pods, and never deletes it: it holds the snapshots' key.
  namespace: hibernal-pod-snapshots
  # A Secret there, of environment variables for the bucket.
  storageSecret: ""
  # No Pod of the runtime class starts on a node whose agent has been evicted.
  priorityClassName: system-node-critical
  # Directories on the node.
  dataDir: /var/lib/hibernal-pods
  kubeletDir: /var/lib/kubelet
  # It holds containerd.sock, and runsc's root.
  containerdDir: /run/containerd
  resources:
    requests: {cpu: 100m, memory: 128Mi}
