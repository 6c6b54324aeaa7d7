{{- define "hibernal.podsRouter" }}
account: hibernal-router
# Templates' default NetworkPolicy admits Pods with this label.
labels: {app: sandbox-router}
args:
- --addr=0.0.0.0:8080
- --open-to={{ .Values.routerOpenTo }}
{{- if .Values.tlsSecret }}
- --tls-addr=0.0.0.0:8443
{{- include "hibernal.nameFlags" . }}
{{- end }}
ports:
- {name: http, containerPort: 8080}
{{- if .Values.tlsSecret }}
- {name: https, containerPort: 8443}
{{- end }}
{{- end }}

{{- define "hibernal.rules.router" }}
# It patches a Sandbox to note its use and to resume it.
- {apiGroups: [agents.x-k8s.io], resources: [sandboxes], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
{{- end }}

{{- define "hibernal.rules.sandboxUser" }}
- {apiGroups: [extensions.agents.x-k8s.io], resources: [sandboxclaims], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [agents.x-k8s.io], resources: [sandboxes], verbs: [get, list, watch]}
- {apiGroups: [agents.x-k8s.io], resources: [sandboxes/proxy], verbs: [create]}
{{- end }}

{{- include "hibernal.role" (list . "router" (include "hibernal.podsRouter" .)) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hibernal-router
---
apiVersion: v1
kind: Service
metadata:
  name: sandbox-router-svc
spec:
  selector: {{- include "hibernal.selector" "router" | nindent 4 }}
  ports:
  - {name: http, port: 8080, targetPort: http}
  {{- if .Values.tlsSecret }}
  - {name: https, port: 8443, targetPort: https}
  {{- end }}
{{- $router := list (dict "kind" "ServiceAccount" "namespace" .Release.Namespace "name" "hibernal-router") }}
{{- include "hibernal.grant" (list "hibernal-router" "" $router (include "hibernal.rules.router" .)) }}
{{- include "hibernal.grant" (list "hibernal-sandbox-user" "" list (include "hibernal.rules.sandboxUser" .)) }}
