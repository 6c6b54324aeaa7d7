# `run` fills in the image.
metadata:
  atespace: storybook
  name: studio
containers:
- name: studio
  image: ${IMAGE}
  wakeupProbe:
    tcpSocket:
      port: 80
    timeoutSeconds: 120
resources:
  limits:
    cpuMillicores: 2000
    memoryBytes: 512Mi
policy:
  onCrash: ON_CRASH_RECOVER
  suspendAfter: 10s
  deleteAfter: 7d
