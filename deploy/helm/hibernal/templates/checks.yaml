{{- if ne .Release.Namespace "ate-system" }}
{{- fail "install it with --namespace ate-system: clients look for api.ate-system.svc" }}
{{- end }}
{{- $workers := include "hibernal.workerNamespaces" . | fromJsonArray }}
{{- if has "ate-system" $workers }}
{{- fail "workers cannot be in ate-system, where a Pod can mount the CA's key and the master key" }}
{{- end }}
{{- range append $workers "ate-system" }}
{{- if has . $.Values.access.secretNamespaces }}
{{- fail (printf "access.secretNamespaces cannot have %s, which holds Hibernal's own Secrets" .) }}
{{- end }}
{{- end }}
