{{- define "hibernal.podsOperator" }}
account: hibernal-pods
args:
- --pods
- --namespace={{ .Release.Namespace }}
- --cluster-domain={{ .Values.clusterDomain }}
ports: []
{{- end }}
{{- include "hibernal.role" (list . "operator" (include "hibernal.podsOperator" .)) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hibernal-pods
