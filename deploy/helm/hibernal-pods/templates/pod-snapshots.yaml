{{- define "hibernal.rules.podSnapshots" }}
- {apiGroups: [podsnapshot.gke.io], resources: [podsnapshots], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [podsnapshot.gke.io], resources: [podsnapshotmanualtriggers, podsnapshotpolicies], verbs: [list, watch]}
- {apiGroups: [podsnapshot.gke.io], resources: [podsnapshotstorageconfigs], verbs: [get, list, watch]}
- apiGroups: [podsnapshot.gke.io]
  resources:
  - podsnapshots/status
  - podsnapshotmanualtriggers/status
  - podsnapshotpolicies/status
  - podsnapshotstorageconfigs/status
  verbs: [patch]
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}

{{- define "hibernal.rules.podSnapshotsAtHome" }}
- {apiGroups: [""], resources: [secrets], resourceNames: [hibernal-pod-snapshots], verbs: [get]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [hibernal-operator], verbs: [get, patch]}
# RBAC cannot limit a plain creation to a name.
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
{{- end }}

{{- define "hibernal.rules.snapshotUser" }}
- {apiGroups: [podsnapshot.gke.io], resources: [podsnapshotmanualtriggers], verbs: [get, list, watch, create, delete]}
- {apiGroups: [podsnapshot.gke.io], resources: [podsnapshots], verbs: [get, list, watch, delete]}
# The SDK suspends and resumes by patching the Sandbox, and then reads its Pod.
- {apiGroups: [agents.x-k8s.io], resources: [sandboxes], verbs: [patch]}
- {apiGroups: [""], resources: [pods], verbs: [get]}
{{- end }}

{{- if .Values.podSnapshots.enabled }}
{{- $given := .Values.podSnapshots }}
{{- if or (contains "-gke" .Capabilities.KubeVersion.Version) (.Capabilities.APIVersions.Has "networking.gke.io/v1") }}
{{- fail "GKE serves podsnapshot.gke.io itself: leave podSnapshots.enabled off" }}
{{- end }}
{{- if has $given.namespace (list .Release.Namespace "ate-system") }}
{{- fail "podSnapshots.namespace must be one of its own, where no operator has its Lease" }}
{{- end }}
{{- $volumes := $given.volumes | default list }}
{{- $mounts := $given.volumeMounts | default list }}
{{- range $name, $path := dict "data" $given.dataDir "containerd" $given.containerdDir "pods" (print $given.kubeletDir "/pods") }}
{{- $type := ternary "DirectoryOrCreate" "Directory" (eq $name "data") }}
{{- $volumes = append $volumes (dict "name" $name "hostPath" (dict "path" $path "type" $type)) }}
{{- /* An emptyDir in memory is a mount of its own, and no other may be kept busy. */}}
{{- $mounts = append $mounts (dict "name" $name "mountPath" $path "mountPropagation" "HostToContainer") }}
{{- end }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $given.namespace }}
  labels: {pod-security.kubernetes.io/enforce: privileged}
  annotations: {helm.sh/resource-policy: keep}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: hibernal-pod-snapshots, namespace: {{ $given.namespace }}}
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: {name: gvisor-snapshots}
handler: runsc-snapshots
scheduling: {{ pick $given "nodeSelector" "tolerations" | toJson }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hibernal-pod-snapshots
  namespace: {{ $given.namespace }}
  labels: {{- include "hibernal.selector" "pod-snapshots" | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "hibernal.selector" "pod-snapshots" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "hibernal.selector" "pod-snapshots" | nindent 8 }}
    spec:
      serviceAccountName: hibernal-pod-snapshots
      enableServiceLinks: false
      imagePullSecrets: {{ include "hibernal.pullSecrets" . }}
      # It runs the node's own runsc, against the node's sandboxes.
      hostPID: true
      {{- with pick $given "nodeSelector" "tolerations" "priorityClassName" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      volumes: {{ toJson $volumes }}
      containers:
      - name: agent
        image: {{ .Values.image | quote }}
        imagePullPolicy: {{ .Values.imagePullPolicy }}
        args:
        - pod-snapshots
        - --node=$(NODE)
        - --namespace={{ $given.namespace }}
        - --data-dir={{ $given.dataDir }}
        - --kubelet-dir={{ $given.kubeletDir }}
        - --containerd-socket={{ $given.containerdDir }}/containerd.sock
        - --health-addr=0.0.0.0:8081
        - --log-format={{ .Values.logFormat }}
        {{- range $given.args }}
        - {{ quote . }}
        {{- end }}
        env:
        - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        {{- range $given.env }}
        - {{ toJson . }}
        {{- end }}
        {{- with $given.storageSecret }}
        envFrom: [{secretRef: {name: {{ quote . }}}}]
        {{- end }}
        volumeMounts: {{ toJson $mounts }}
        resources: {{ toJson $given.resources }}
        securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
        terminationMessagePolicy: FallbackToLogsOnError
        readinessProbe:
          httpGet: {path: /readyz, port: 8081}
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 5
{{- $agent := list (dict "kind" "ServiceAccount" "namespace" $given.namespace "name" "hibernal-pod-snapshots") }}
{{- include "hibernal.grant" (list "hibernal-pod-snapshots" "" $agent (include "hibernal.rules.podSnapshots" .)) }}
{{- include "hibernal.grant" (list "hibernal-pod-snapshots" $given.namespace $agent (include "hibernal.rules.podSnapshotsAtHome" .)) }}
{{- include "hibernal.grant" (list "hibernal-snapshot-user" "" list (include "hibernal.rules.snapshotUser" .)) }}
{{- end }}
