# Required: an image built from deploy/Containerfile.
image: ""
imagePullPolicy: IfNotPresent
# Names of Secrets in the release's namespace.
imagePullSecrets: []
logFormat: text

# What the names of the cluster's Services end in.
clusterDomain: cluster.local

# It also takes args, env, volumes, volumeMounts, podAnnotations, nodeSelector, tolerations and
# priorityClassName.
operator:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
