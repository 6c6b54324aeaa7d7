apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: workerpools.ate.dev
spec:
  group: ate.dev
  scope: Namespaced
  names: {kind: WorkerPool, listKind: WorkerPoolList, plural: workerpools, singular: workerpool}
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - {name: Desired, type: integer, jsonPath: .spec.replicas}
    - {name: Replicas, type: integer, jsonPath: .status.replicas}
    - {name: Ready, type: integer, jsonPath: .status.readyReplicas}
    - {name: SandboxConfig, type: string, jsonPath: ".status.sandboxClasses[0].configRef.name"}
    - {name: Resolved, type: string, jsonPath: '.status.sandboxClasses[0].conditions[?(@.type=="Resolved")].status'}
    - {name: Served, type: string, jsonPath: '.status.sandboxClasses[0].conditions[?(@.type=="Served")].status'}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: Privileged Pods that run actors. Worker selectors match the pool's own labels.
        type: object
        required: [spec]
        x-kubernetes-validations:
        - rule: self.metadata.name.size() <= 63 && !self.metadata.name.contains('.')
          message: the name must have at most 63 characters, and no dot
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          spec:
            type: object
            required: [replicas, workerImage, sandboxClasses]
            properties:
              replicas: {type: integer, format: int32, minimum: 0, description: How many workers.}
              workerImage: {type: string, minLength: 1, description: An image of Hibernal.}
              sandboxClasses:
                description: Exactly one.
                type: array
                minItems: 1
                maxItems: 1
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [name]
                x-kubernetes-validations:
                - rule: self.all(it, oldSelf.exists(old, old.name == it.name))
                  message: a pool's sandbox class cannot change
                items:
                  type: object
                  required: [name]
                  properties:
                    name: {type: string, enum: [gvisor, microvm], maxLength: 16}
                    configRef: &reference
                      description: A SandboxConfig. A spec with none takes the default of its class.
                      type: object
                      required: [name]
                      properties:
                        name: {type: string, minLength: 1, maxLength: 253}
              template:
                description: Settings of the worker Pods.
                type: object
                properties:
                  labels:
                    type: object
                    maxProperties: 64
                    additionalProperties:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                    x-kubernetes-validations: &keys
                    - rule: self.all(key, !key.startsWith('ate.dev/') && !key.contains('.ate.dev/'))
                      message: keys under ate.dev are reserved
                    - rule: self.all(key, !format.qualifiedName().validate(key).hasValue())
                      message: each key must be a name, with an optional DNS prefix
                  annotations:
                    type: object
                    maxProperties: 64
                    additionalProperties: {type: string}
                    x-kubernetes-validations: *keys
                  nodeSelector:
                    type: object
                    additionalProperties: {type: string}
                  tolerations:
                    type: array
                    maxItems: 16
                    items:
                      type: object
                      properties:
                        key: {type: string}
                        operator: {type: string}
                        value: {type: string}
                        effect: {type: string}
                        tolerationSeconds: {type: integer, format: int64}
                  priorityClassName: {type: string}
                  nodeAffinity:
                    type: object
                    properties:
                      requiredDuringSchedulingIgnoredDuringExecution:
                        type: object
                        required: [nodeSelectorTerms]
                        properties:
                          nodeSelectorTerms:
                            type: array
                            items: &term
                              type: object
                              properties:
                                matchExpressions: &requirements
                                  type: array
                                  items:
                                    type: object
                                    required: [key, operator]
                                    properties:
                                      key: {type: string}
                                      operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist, Gt, Lt]}
                                      values: {type: array, items: {type: string}}
                                matchFields: *requirements
                      preferredDuringSchedulingIgnoredDuringExecution:
                        type: array
                        items:
                          type: object
                          required: [weight, preference]
                          properties:
                            weight: {type: integer, format: int32, minimum: 1, maximum: 100}
                            preference: *term
                  resources:
                    description: The limits are each worker's capacity.
                    type: object
                    properties:
                      limits: &quantities
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          anyOf: [{type: integer}, {type: string}]
                          pattern: ^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          minimum: 0
                      requests: *quantities
                  serviceAccountName:
                    description: The default is ateworker.
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
          status:
            type: object
            properties:
              replicas: {type: integer, format: int32}
              readyReplicas: {type: integer, format: int32}
              selector: {type: string}
              sandboxClasses:
                type: array
                maxItems: 1
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [name]
                items:
                  type: object
                  required: [name]
                  properties:
                    name: {type: string}
                    configRef: *reference
                    pendingConfigRef: *reference
                    conditions:
                      type: array
                      x-kubernetes-list-type: map
                      x-kubernetes-list-map-keys: [type]
                      items:
                        type: object
                        required: [type, status, reason, message, lastTransitionTime]
                        properties:
                          type: {type: string}
                          status: {type: string, enum: ["True", "False", Unknown]}
                          reason: {type: string}
                          message: {type: string}
                          observedGeneration: {type: integer, format: int64}
                          lastTransitionTime: {type: string, format: date-time}
