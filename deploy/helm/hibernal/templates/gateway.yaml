{{- define "hibernal.gateway" }}
account: atenet-router
annotations:
  cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
args:
- --control=control.ate-system.svc:8443
- --ca-file=/run/hibernal/ca.pem
- --service-account-token-file=/run/hibernal/token
- --data-dir=/var/lib/hibernal/gateway
- --gateway-addr=0.0.0.0:8080
- --connect-addr=0.0.0.0:8444
- --metrics-addr=0.0.0.0:9090
{{- include "hibernal.nameFlags" . }}
ports:
- {name: https, containerPort: 8080}
- {name: connect, containerPort: 8444}
- {name: metrics, containerPort: 9090}
volumes:
- name: data
  emptyDir: {medium: Memory, sizeLimit: 1Mi}
- name: identity
  projected:
    sources:
    - serviceAccountToken: {audience: hibernal, expirationSeconds: 3600, path: token}
    - configMap: {name: hibernal-ca}
volumeMounts:
- {name: data, mountPath: /var/lib/hibernal}
- {name: identity, mountPath: /run/hibernal, readOnly: true}
{{- end }}
{{- include "hibernal.role" (list . "gateway" (include "hibernal.gateway" .)) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: atenet-router
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  name: atenet-router
  annotations: {{ toJson .Values.gateway.service.annotations }}
spec:
  type: {{ .Values.gateway.service.type }}
  # The console's sessions are in one gateway's memory.
  sessionAffinity: ClientIP
  {{- if ne .Values.gateway.service.type "ClusterIP" }}
  externalTrafficPolicy: Local
  {{- end }}
  selector: {{- include "hibernal.selector" "gateway" | nindent 4 }}
  ports:
  - {name: https, port: 443, targetPort: https}
  - {name: connect, port: 8444, targetPort: connect}
