{{- define "hibernal.operator" }}
{{- $extras := pick .Values.workers "env" "volumes" "volumeMounts" }}
{{- $_ := set $extras "imagePullSecrets" (include "hibernal.pullSecrets" . | fromJsonArray) }}
{{- $args := prepend .Values.workers.args (printf "--log-format=%s" .Values.logFormat) }}
{{- if or (has "ExternalVolumes" .Values.preview) (has "ALL" .Values.preview) }}
{{- /* CSI drivers listen here, and mount only where they can see. */}}
{{- $path := "/var/lib/kubelet/plugins" }}
{{- $args = append $args (printf "--volume-dir=%s/hibernal/$(POD_NAME)" $path) }}
{{- $_ := set $extras "volumes" (append $extras.volumes (dict "name" "csi" "hostPath" (dict "path" $path "type" "Directory"))) }}
{{- $mount := dict "name" "csi" "mountPath" $path "mountPropagation" "HostToContainer" }}
{{- $_ := set $extras "volumeMounts" (append $extras.volumeMounts $mount) }}
{{- end }}
account: ate-controller
args:
- --metrics-addr=0.0.0.0:9090
- --credentials-secret={{ .Values.credentialsSecret }}
{{- with .Values.storage.secret }}
- {{ printf "--storage-secret=%s" . | quote }}
{{- end }}
{{- include "hibernal.nodeAccountFlags" . }}
{{- /* Its variables are for the worker's kubelet to fill. */}}
- {{ set $extras "args" $args | toJson | replace "$" "$$" | printf "--worker-extras=%s" | quote }}
ports:
- {name: metrics, containerPort: 9090}
{{- end }}
{{- include "hibernal.role" (list . "operator" (include "hibernal.operator" .)) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ate-controller
---
apiVersion: v1
kind: Service
metadata:
  name: operator
spec:
  selector: {{- include "hibernal.selector" "operator" | nindent 4 }}
  ports:
  - {name: metrics, port: 9090, targetPort: metrics}
