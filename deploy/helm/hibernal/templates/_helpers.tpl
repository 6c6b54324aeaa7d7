{{/* Takes a role's name. The client finds Pods by these. */}}
{{- define "hibernal.selector" -}}
app.kubernetes.io/name: hibernal
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* A JSON list. */}}
{{- define "hibernal.workerNamespaces" -}}
{{ prepend .Values.workers.otherNamespaces .Values.workers.namespace | uniq | toJson }}
{{- end }}

{{- define "hibernal.nodeAccountFlags" -}}
{{- range $namespace := include "hibernal.workerNamespaces" . | fromJsonArray }}
{{- range $.Values.workers.accounts }}
- --node-account={{ $namespace }}/{{ . }}
{{- end }}
{{- end }}
{{- end }}

{{/* What control and the gateway must agree on. */}}
{{- define "hibernal.nameFlags" -}}
{{- with .Values.domain }}
- {{ printf "--domain=%s" . | quote }}
{{- end }}
{{- if .Values.tlsSecret }}
- --tls-cert=/run/tls/tls.crt
- --tls-key=/run/tls/tls.key
{{- end }}
{{- end }}

{{- define "hibernal.pullSecrets" -}}
{{- $named := list }}
{{- range .Values.imagePullSecrets }}{{ $named = append $named (dict "name" .) }}{{ end }}
{{- toJson $named }}
{{- end }}

{{/*
A role's Deployment and disruption budget. It takes the chart's context, the role's name, and a YAML text
with its account, args, ports, and any env, envFrom, volumes, volumeMounts, labels and annotations.
*/}}
{{- define "hibernal.role" -}}
{{- $values := (index . 0).Values }}
{{- $role := index . 1 }}
{{- $own := index . 2 | fromYaml }}
{{- with $own.Error }}{{ fail . }}{{ end }}
{{- $given := get $values $role }}
{{- $serves := ne $role "operator" }}
{{- $volumes := concat ($own.volumes | default list) ($given.volumes | default list) }}
{{- $mounts := concat ($own.volumeMounts | default list) ($given.volumeMounts | default list) }}
{{- if and $serves $values.tlsSecret }}
{{- $volumes = append $volumes (dict "name" "tls" "secret" (dict "secretName" $values.tlsSecret "defaultMode" 288)) }}
{{- $mounts = append $mounts (dict "name" "tls" "mountPath" "/run/tls" "readOnly" true) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hibernal-{{ $role }}
  labels: {{- include "hibernal.selector" $role | nindent 4 }}
spec:
  replicas: {{ $given.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "hibernal.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "hibernal.selector" $role | fromYaml) ($own.labels | default dict) | toJson }}
      annotations: {{ merge dict ($own.annotations | default dict) ($given.podAnnotations | default dict) | toJson }}
    spec:
      serviceAccountName: {{ $own.account }}
      enableServiceLinks: false
      imagePullSecrets: {{ include "hibernal.pullSecrets" (index . 0) }}
      terminationGracePeriodSeconds: {{ add $values.shutdownDelaySeconds 120 }}
      {{- with pick $given "nodeSelector" "tolerations" "priorityClassName" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      topologySpreadConstraints:
      {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
      - topologyKey: {{ . }}
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {{- include "hibernal.selector" $role | nindent 12 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      volumes: {{ toJson $volumes }}
      containers:
      - name: {{ $role }}
        image: {{ $values.image | quote }}
        imagePullPolicy: {{ $values.imagePullPolicy }}
        args:
        - {{ $role }}
        - --health-addr=0.0.0.0:8081
        - --log-format={{ $values.logFormat }}
        {{- concat $own.args ($given.args | default list) | toYaml | nindent 8 }}
        env: {{ concat ($own.env | default list) ($given.env | default list) | toJson }}
        envFrom: {{ $own.envFrom | default list | toJson }}
        ports: {{ append $own.ports (dict "name" "health" "containerPort" 8081) | toJson }}
        volumeMounts: {{ toJson $mounts }}
        resources: {{ $given.resources | default dict | toJson }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        terminationMessagePolicy: FallbackToLogsOnError
        readinessProbe:
          httpGet: {path: /readyz, port: health}
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 5
        livenessProbe:
          httpGet: {path: /healthz, port: health}
          timeoutSeconds: 10
          failureThreshold: 6
        {{- if $serves }}
        lifecycle:
          preStop:
            sleep: {seconds: {{ $values.shutdownDelaySeconds }}}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hibernal-{{ $role }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "hibernal.selector" $role | nindent 6 }}
{{- end }}

{{/* A role and its binding. It takes a name, a namespace or "" for the cluster, subjects, and rules as YAML. */}}
{{- define "hibernal.grant" -}}
{{- $name := index . 0 }}
{{- $namespace := index . 1 }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- $metadata := ternary (dict "name" $name) (dict "name" $name "namespace" $namespace) (empty $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: {{- index . 3 | trim | nindent 0 }}
{{- with index . 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: {{ toJson . }}
{{- end }}
{{- end }}
