# One list, so that the four can share parts. Specs of Pods, volume claims and network rules are kept
# whole, and the API server checks them when the operator makes the object. Only the parts that the
# operator adds to have a schema here.
apiVersion: v1
kind: List
items:
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: sandboxes.agents.x-k8s.io
  spec:
    group: agents.x-k8s.io
    scope: Namespaced
    names: {kind: Sandbox, listKind: SandboxList, plural: sandboxes, singular: sandbox, shortNames: [sandbox]}
    versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
      - &readyColumn {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
      - &reasonColumn {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
      - &ageColumn {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: One Pod with a stable name and storage, which can be suspended and can expire.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [podTemplate]
              x-kubernetes-validations:
              - rule: >-
                  has(self.volumeClaimTemplates) && has(oldSelf.volumeClaimTemplates)
                  ? self.volumeClaimTemplates == oldSelf.volumeClaimTemplates
                  : has(self.volumeClaimTemplates) == has(oldSelf.volumeClaimTemplates)
                message: volumeClaimTemplates is immutable
              properties:
                podTemplate: &podTemplate
                  type: object
                  required: [spec]
                  properties:
                    metadata: &podMetadata
                      type: object
                      properties:
                        labels: &texts {type: object, additionalProperties: {type: string}}
                        annotations: *texts
                    spec:
                      description: A PodSpec. A change reaches only the next Pod.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      required: [containers]
                      properties:
                        containers: &containers
                          type: array
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [name]
                            properties:
                              name: {type: string}
                              env: &objects
                                type: array
                                items: &object {type: object, x-kubernetes-preserve-unknown-fields: true}
                        initContainers: *containers
                        volumes: *objects
                        dnsConfig: *object
                volumeClaimTemplates: &volumeClaimTemplates
                  description: Each becomes the volume claim NAME-SANDBOX, and the Pod's volume NAME.
                  type: array
                  items:
                    type: object
                    required: [spec]
                    properties:
                      metadata:
                        type: object
                        properties: {name: {type: string}, labels: *texts, annotations: *texts}
                      spec: *object
                service: &service
                  description: Whether it has a headless Service. If unset, none is made or deleted.
                  type: boolean
                operatingMode:
                  description: Suspended deletes the Pod, and keeps the Service and the volume claims.
                  type: string
                  enum: [Running, Suspended]
                  default: Running
                shutdownTime: &time {type: string, format: date-time}
                shutdownPolicy:
                  description: What becomes of the Sandbox itself at shutdownTime.
                  type: string
                  enum: [Retain, Delete]
                  default: Retain
            status:
              type: object
              properties:
                conditions: &conditions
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
                      lastTransitionTime: *time
                podIPs: &strings {type: array, items: {type: string}}
                nodeName: {type: string}
                service: {type: string}
                serviceFQDN: {type: string}
                selector: {type: string}

- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: sandboxtemplates.extensions.agents.x-k8s.io
  spec:
    group: extensions.agents.x-k8s.io
    scope: Namespaced
    names:
      kind: SandboxTemplate
      listKind: SandboxTemplateList
      plural: sandboxtemplates
      singular: sandboxtemplate
      shortNames: [sandboxtemplate]
    versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          description: What the Sandboxes of a pool are like, and what they may reach.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [podTemplate]
              properties:
                podTemplate: *podTemplate
                volumeClaimTemplates: *volumeClaimTemplates
                service: *service
                networkPolicy:
                  description: Rules as in a NetworkPolicy. A direction with none is denied.
                  type: object
                  properties: {ingress: *objects, egress: *objects}
                networkPolicyManagement: {type: string, enum: [Managed, Unmanaged], default: Managed}
                envVarsInjectionPolicy: &injectionPolicy
                  description: Allowed lets a claim add names, and Overrides also lets it replace them.
                  type: string
                  enum: [Disallowed, Allowed, Overrides]
                  default: Disallowed
                volumeClaimTemplatesPolicy: *injectionPolicy
            status:
              type: object
              properties: {conditions: *conditions}

- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: sandboxwarmpools.extensions.agents.x-k8s.io
  spec:
    group: extensions.agents.x-k8s.io
    scope: Namespaced
    names:
      kind: SandboxWarmPool
      listKind: SandboxWarmPoolList
      plural: sandboxwarmpools
      singular: sandboxwarmpool
      shortNames: [swp]
    versions:
    - name: v1beta1
      served: true
      storage: true
      subresources:
        status: {}
        scale:
          specReplicasPath: .spec.replicas
          statusReplicasPath: .status.replicas
          labelSelectorPath: .status.selector
      additionalPrinterColumns:
      - {name: Ready, type: integer, jsonPath: .status.readyReplicas}
      - {name: Desired, type: integer, jsonPath: .spec.replicas}
      - *ageColumn
      schema:
        openAPIV3Schema:
          description: Sandboxes that are started before they are claimed.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [sandboxTemplateRef]
              properties:
                replicas: {type: integer, format: int32, minimum: 0, default: 1}
                sandboxTemplateRef: &reference
                  type: object
                  required: [name]
                  properties:
                    name: {type: string, minLength: 1, maxLength: 253}
                updateStrategy:
                  type: object
                  properties:
                    type:
                      description: When members of an earlier template go, at once or as they are claimed.
                      type: string
                      enum: [Recreate, OnReplenish]
                      default: OnReplenish
            status:
              type: object
              properties:
                conditions: *conditions
                replicas: {type: integer, format: int32}
                readyReplicas: {type: integer, format: int32}
                selector: {type: string}
                observedGeneration: {type: integer, format: int64}

- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata:
    name: sandboxclaims.extensions.agents.x-k8s.io
  spec:
    group: extensions.agents.x-k8s.io
    scope: Namespaced
    names:
      kind: SandboxClaim
      listKind: SandboxClaimList
      plural: sandboxclaims
      singular: sandboxclaim
      shortNames: [sandboxclaim]
    versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
      - *readyColumn
      - {name: Sandbox, type: string, jsonPath: .status.sandbox.name}
      - *reasonColumn
      - *ageColumn
      schema:
        openAPIV3Schema:
          description: A request for one Sandbox, from a pool if it has one.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [warmPoolRef]
              properties:
                warmPoolRef: *reference
                lifecycle:
                  type: object
                  properties:
                    shutdownTime: *time
                    ttlSecondsAfterFinished: {type: integer, format: int32, minimum: 0}
                    shutdownPolicy:
                      description: At expiry, Retain deletes only the Sandbox, and the others the claim too.
                      type: string
                      enum: [Retain, Delete, DeleteForeground]
                      default: Retain
                additionalPodMetadata: *podMetadata
                env:
                  description: Any of these, or of volumeClaimTemplates, forces a cold start.
                  type: array
                  items:
                    type: object
                    required: [name, value]
                    properties: {name: {type: string}, value: {type: string}, containerName: {type: string}}
                volumeClaimTemplates: *volumeClaimTemplates
            status:
              type: object
              properties:
                conditions: *conditions
                sandbox:
                  type: object
                  properties: {name: {type: string}, podIPs: *strings, serviceFQDN: {type: string}}
