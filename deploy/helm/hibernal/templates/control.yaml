{{- define "hibernal.control" }}
account: ate-api-server
annotations:
  checksum/settings: {{ pick .Values.access "authenticationConfig" "credentialConfig" | toJson | sha256sum | quote }}
args:
- --kubernetes
- --credentials-dir=/run/credentials
- {{ printf "--storage=%s" .Values.storage.url | quote }}
- {{ printf "--gateway-url=%s" .Values.gateway.url | quote }}
- --gateway-account=ate-system/atenet-router
{{- include "hibernal.nodeAccountFlags" . }}
{{- include "hibernal.nameFlags" . }}
{{- range prepend .Values.access.owners "system:serviceaccount:ate-system:ate-client" }}
- {{ printf "--authz-bootstrap-owners=%s" . | quote }}
{{- end }}
{{- with .Values.preview }}
- {{ join "," . | printf "--preview=%s" | quote }}
{{- end }}
{{- if .Values.access.authenticationConfig }}
- --authentication-config=/run/settings/authentication.yaml
{{- end }}
{{- if .Values.access.credentialConfig }}
- --credential-config=/run/settings/credentials.yaml
{{- end }}
ports:
- {name: https, containerPort: 8443}
env:
- name: HIBERNAL_DATABASE_URL
  valueFrom:
    secretKeyRef: {name: {{ .Values.database.secret | quote }}, key: {{ .Values.database.key | quote }}}
{{- if .Values.database.caKey }}
- {name: PGSSLROOTCERT, value: /run/database/ca.pem}
{{- end }}
{{- with .Values.storage.secret }}
envFrom:
- secretRef: {name: {{ quote . }}}
{{- end }}
volumes:
- name: credentials
  secret: {secretName: {{ .Values.credentialsSecret | quote }}, defaultMode: 0440}
- name: settings
  configMap: {name: hibernal-control}
{{- with .Values.database.caKey }}
- name: database
  secret: {secretName: {{ $.Values.database.secret | quote }}, items: [{key: {{ quote . }}, path: ca.pem}]}
{{- end }}
volumeMounts:
- {name: credentials, mountPath: /run/credentials, readOnly: true}
- {name: settings, mountPath: /run/settings, readOnly: true}
{{- if .Values.database.caKey }}
- {name: database, mountPath: /run/database, readOnly: true}
{{- end }}
{{- end }}
{{- include "hibernal.role" (list . "control" (include "hibernal.control" .)) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hibernal-control
data:
  authentication.yaml: {{ toYaml .Values.access.authenticationConfig | quote }}
  credentials.yaml: {{ toYaml .Values.access.credentialConfig | quote }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ate-api-server
  annotations: {{ toJson .Values.storage.accountAnnotations }}
---
apiVersion: v1
kind: Service
metadata:
  name: api
  annotations: {{ toJson .Values.control.service.annotations }}
spec:
  type: {{ .Values.control.service.type }}
  selector: {{- include "hibernal.selector" "control" | nindent 4 }}
  ports:
  - {name: https, port: 443, targetPort: https}
---
# The issuer of actors' JWTs.
apiVersion: v1
kind: Service
metadata:
  name: idp
spec:
  selector: {{- include "hibernal.selector" "control" | nindent 4 }}
  ports:
  - {name: https, port: 443, targetPort: https}
---
# Members choose among the replicas themselves.
apiVersion: v1
kind: Service
metadata:
  name: control
spec:
  clusterIP: None
  selector: {{- include "hibernal.selector" "control" | nindent 4 }}
  ports:
  - {name: https, port: 8443, targetPort: https}
