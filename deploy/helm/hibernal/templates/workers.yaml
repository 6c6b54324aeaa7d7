apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Values.workers.namespace | quote }}
  labels:
    pod-security.kubernetes.io/enforce: privileged
{{- range $namespace := include "hibernal.workerNamespaces" . | fromJsonArray }}
{{- range $.Values.workers.accounts }}
---
# It has no rights in Kubernetes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote . }}
  namespace: {{ quote $namespace }}
  annotations: {{ toJson $.Values.storage.accountAnnotations }}
automountServiceAccountToken: false
{{- end }}
{{- end }}
---
# The release that scripts/lib/setup.sh pins, and that the image has.
apiVersion: ate.dev/v1
kind: SandboxConfig
metadata:
  name: gvisor-default
  annotations:
    sandboxconfig.ate.dev/is-class-default: "true"
spec:
  sandboxClass: gvisor
  defaultVersion: release-20260622
  versions:
  - name: release-20260622
    assets:
      amd64:
        gvisor:
          url: https://storage.googleapis.com/gvisor/releases/release/20260622/x86_64/runsc
          sha256: f18a948bf9c8bbb54eb998549a3a8d719a1c7de2efbe8fdd2ff0ee5fecd06f19
      arm64:
        gvisor:
          url: https://storage.googleapis.com/gvisor/releases/release/20260622/aarch64/runsc
          sha256: 62eee121f8c188e347c428acc96f111568ede3be37b906046b6f28bbe2cc40c0
{{- if .Values.pool.enabled }}
---
apiVersion: ate.dev/v1
kind: WorkerPool
metadata:
  name: default
  namespace: {{ .Values.workers.namespace | quote }}
  labels: {{ toJson .Values.pool.labels }}
spec:
  replicas: {{ .Values.pool.replicas }}
  workerImage: {{ .Values.image | quote }}
  sandboxClasses:
  - name: gvisor
  template: {{ toJson .Values.pool.template }}
{{- end }}
