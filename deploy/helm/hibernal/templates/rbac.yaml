{{- define "hibernal.rules.control" }}
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get]}
- {apiGroups: [ate.dev], resources: [csidriverconfigs], verbs: [list]}
{{- end }}

{{- define "hibernal.rules.secrets" }}
- {apiGroups: [""], resources: [secrets], verbs: [get]}
{{- end }}

{{- define "hibernal.rules.operator" }}
- {apiGroups: [ate.dev], resources: [workerpools], verbs: [list, watch]}
- {apiGroups: [ate.dev], resources: [workerpools/status], verbs: [patch]}
- {apiGroups: [ate.dev], resources: [sandboxconfigs], verbs: [list, watch, patch]}
- {apiGroups: [""], resources: [nodes], verbs: [get]}
# For its /metrics.
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
{{- end }}

{{- define "hibernal.rules.operatorAtHome" }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [hibernal-ca], verbs: [create, patch]}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: {{ list .Values.credentialsSecret .Values.storage.secret | compact | toJson }}
  verbs: [get]
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [hibernal-operator], verbs: [get, patch]}
# RBAC cannot limit a plain creation to a name.
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
{{- end }}

{{- define "hibernal.rules.operatorAmongWorkers" }}
# So that deleting a pool in the foreground waits for its Pods.
- {apiGroups: [ate.dev], resources: [workerpools/finalizers], verbs: [update]}
- {apiGroups: [apps], resources: [deployments], verbs: [list, watch, create, patch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [create, patch]}
- {apiGroups: [""], resources: [configmaps], verbs: [create, patch]}
- {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
{{- if .Values.storage.secret }}
- {apiGroups: [""], resources: [secrets], resourceNames: [hibernal-worker-storage], verbs: [create, patch]}
{{- end }}
{{- end }}

{{- define "hibernal.rules.user" }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [hibernal-ca], verbs: [get]}
- {apiGroups: [""], resources: [pods], verbs: [list]}
- {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
{{- end }}

{{- define "hibernal.rules.admin" }}
{{- include "hibernal.rules.user" . }}
- {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [ate-client], verbs: [create]}
{{- end }}

{{- $control := list (dict "kind" "ServiceAccount" "namespace" "ate-system" "name" "ate-api-server") }}
{{- $operator := list (dict "kind" "ServiceAccount" "namespace" "ate-system" "name" "ate-controller") }}
# No Pod runs as it. `kubectl ate` asks for its tokens.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ate-client
automountServiceAccountToken: false
{{- include "hibernal.grant" (list "hibernal-admin" "ate-system" .Values.access.admins (include "hibernal.rules.admin" .)) }}
{{- include "hibernal.grant" (list "hibernal-user" "ate-system" .Values.access.users (include "hibernal.rules.user" .)) }}
{{- include "hibernal.grant" (list "hibernal-control" "" $control (include "hibernal.rules.control" .)) }}
{{- range .Values.access.secretNamespaces }}
{{- include "hibernal.grant" (list "hibernal-control" . $control (include "hibernal.rules.secrets" $)) }}
{{- end }}
{{- include "hibernal.grant" (list "hibernal-operator" "" $operator (include "hibernal.rules.operator" .)) }}
{{- include "hibernal.grant" (list "hibernal-operator" "ate-system" $operator (include "hibernal.rules.operatorAtHome" .)) }}
{{- range include "hibernal.workerNamespaces" . | fromJsonArray }}
{{- include "hibernal.grant" (list "hibernal-operator" . $operator (include "hibernal.rules.operatorAmongWorkers" $)) }}
{{- end }}
