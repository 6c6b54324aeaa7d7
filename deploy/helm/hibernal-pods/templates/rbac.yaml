{{- define "hibernal.rules.pods" }}
- {apiGroups: [agents.x-k8s.io], resources: [sandboxes], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [agents.x-k8s.io], resources: [sandboxes/status], verbs: [patch]}
- {apiGroups: [extensions.agents.x-k8s.io], resources: [sandboxtemplates], verbs: [get, list, watch, patch]}
- {apiGroups: [extensions.agents.x-k8s.io], resources: [sandboxwarmpools], verbs: [get, list, watch]}
- {apiGroups: [extensions.agents.x-k8s.io], resources: [sandboxclaims], verbs: [list, watch, patch, delete]}
- apiGroups: [extensions.agents.x-k8s.io]
  resources: [sandboxtemplates/status, sandboxwarmpools/status, sandboxclaims/status]
  verbs: [patch]
# So that deleting one in the foreground waits for what it owns.
- {apiGroups: [agents.x-k8s.io], resources: [sandboxes/finalizers], verbs: [update]}
- apiGroups: [extensions.agents.x-k8s.io]
  resources: [sandboxtemplates/finalizers, sandboxwarmpools/finalizers, sandboxclaims/finalizers]
  verbs: [update]
# It deletes no volume claim itself, but only who may delete an object may give it an owner.
- apiGroups: [""]
  resources: [pods, services, persistentvolumeclaims]
  verbs: [get, list, watch, create, patch, delete]
- {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}

{{- define "hibernal.rules.podsAtHome" }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [agent-sandbox-config], verbs: [list, watch]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [hibernal-operator], verbs: [get, patch]}
# RBAC cannot limit a plain creation to a name.
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
{{- end }}

{{- if eq .Release.Namespace "ate-system" }}
{{- fail "install it outside ate-system, where the operator of worker pools has its Lease" }}
{{- end }}
{{- $operator := list (dict "kind" "ServiceAccount" "namespace" .Release.Namespace "name" "hibernal-pods") }}
{{- include "hibernal.grant" (list "hibernal-pods" "" $operator (include "hibernal.rules.pods" .)) }}
{{- include "hibernal.grant" (list "hibernal-pods" .Release.Namespace $operator (include "hibernal.rules.podsAtHome" .)) }}
