{{- /*
Not in crds/, which Helm installs unasked: GKE has its own. Helm refuses to take over ones that it did not make.
*/}}
{{- define "hibernal.podSnapshotKinds" }}
PodSnapshotStorageConfig:
  plural: podsnapshotstorageconfigs
  scope: Cluster
  condition: Ready
  description: Where Pod snapshots are stored.
  spec:
    required: [snapshotStorageConfig]
    properties:
      snapshotStorageConfig:
        type: object
        x-kubernetes-validations:
        - {rule: has(self.gcs) != has(self.url), message: give either gcs or url}
        properties:
          url: {type: string, description: "Not on GKE. An s3:, gs: or file: URL."}
          gcs:
            type: object
            required: [bucket]
            properties:
              bucket: {type: string}
              path: {type: string}
              tokenSource: {type: string, description: Ignored. The agents use their own identity.}
PodSnapshotPolicy:
  plural: podsnapshotpolicies
  condition: Ready
  description: Which Pods can have snapshots, and how those are grouped and kept.
  spec:
    required: [selector, storageConfigName, triggerConfig]
    properties:
      storageConfigName: {type: string, minLength: 1}
      snapshotScope: {type: string}
      selector:
        type: object
        properties:
          matchLabels: {type: object, additionalProperties: {type: string}}
          matchExpressions:
            type: array
            items:
              type: object
              required: [key, operator]
              properties:
                key: {type: string}
                operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                values: {type: array, items: {type: string}}
      triggerConfig:
        type: object
        required: [type]
        properties:
          type: {type: string, enum: [manual, workload]}
          postCheckpoint: {type: string, enum: [resume, stop]}
      retentionConfig:
        type: object
        properties:
          lastAccessTimeout: {type: string}
      snapshotGroupingRules:
        type: object
        properties:
          groupByLabelValue:
            type: object
            properties:
              labels: {type: array, items: {type: string}}
              groupRetentionPolicy:
                type: object
                properties:
                  maxSnapshotCountPerGroup: {type: integer, minimum: 1}
PodSnapshotManualTrigger:
  plural: podsnapshotmanualtriggers
  condition: Triggered
  description: A request for one snapshot of a Pod.
  spec:
    required: [targetPod]
    x-kubernetes-validations: [{rule: self == oldSelf, message: spec is immutable}]
    properties:
      targetPod: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'}
  status:
    nodeName: {type: string}
    snapshotCreated: {type: object, properties: {name: {type: string}}}
PodSnapshot:
  plural: podsnapshots
  condition: Ready
  description: A Pod's saved memory and files. Deleting it deletes them.
  spec:
    x-kubernetes-validations: [{rule: self == oldSelf, message: spec is immutable}]
    properties:
      policyName: {type: string}
      origin:
        description: Not on GKE. What an agent needs to restore it.
        type: object
        properties:
          node: {type: string}
          podSpecHash: {type: string}
          group: {type: string}
          location: {type: string}
          objects: {type: array, items: {type: string}}
          takenAt: {type: string, format: date-time}
  status:
    lastAccessTime: {type: string, format: date-time}
{{- end }}

{{- if .Values.podSnapshots.enabled }}
{{- range $kind, $it := include "hibernal.podSnapshotKinds" . | fromYaml }}
{{- $condition := printf ".status.conditions[?(@.type==%q)]" $it.condition }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $it.plural }}.podsnapshot.gke.io
  # With them would go every snapshot.
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: podsnapshot.gke.io
  scope: {{ $it.scope | default "Namespaced" }}
  names: {kind: {{ $kind }}, plural: {{ $it.plural }}}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    additionalPrinterColumns:
    - {name: {{ $it.condition }}, type: string, jsonPath: '{{ $condition }}.status'}
    - {name: Reason, type: string, jsonPath: '{{ $condition }}.reason'}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: {{ quote $it.description }}
        type: object
        required: [spec]
        properties:
          spec: {{ set $it.spec "type" "object" | toJson }}
          status:
            type: object
            properties:
              {{- range $field, $schema := $it.status }}
              {{ $field }}: {{ toJson $schema }}
              {{- end }}
              observedGeneration: {type: integer, format: int64}
              conditions:
                type: array
                items:
                  type: object
                  required: [type, status]
                  properties:
                    type: {type: string}
                    status: {type: string}
                    reason: {type: string}
                    message: {type: string}
                    observedGeneration: {type: integer, format: int64}
                    lastTransitionTime: {type: string, format: date-time}
{{- end }}
{{- end }}
