apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxconfigs.ate.dev
spec:
  group: ate.dev
  scope: Cluster
  names: {kind: SandboxConfig, listKind: SandboxConfigList, plural: sandboxconfigs, singular: sandboxconfig}
  versions:
  - name: v1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Class, type: string, jsonPath: .spec.sandboxClass}
    - {name: Default, type: string, jsonPath: .spec.defaultVersion}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: The versions of a sandbox runtime, and where workers fetch them.
        type: object
        required: [spec]
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          spec:
            type: object
            required: [defaultVersion, versions]
            x-kubernetes-validations:
            - rule: self.versions.exists(it, it.name == self.defaultVersion && it.state == 'Enabled')
              message: defaultVersion must name an enabled version
            - rule: >-
                self.sandboxClass != 'gvisor' || self.versions.all(it, !has(it.assets) ||
                it.assets.all(arch, 'gvisor' in it.assets[arch]))
              message: each architecture of a gVisor version needs the asset gvisor
            - rule: >-
                self.sandboxClass != 'microvm' || self.versions.all(it, !has(it.assets) ||
                it.assets.all(arch, ['cloud-hypervisor', 'virtiofsd', 'kata-kernel', 'kata-image']
                .all(asset, asset in it.assets[arch])))
              message: >-
                each architecture of a microVM version needs the assets cloud-hypervisor, virtiofsd,
                kata-kernel and kata-image
            properties:
              sandboxClass: {type: string, enum: [gvisor, microvm], default: gvisor, maxLength: 16}
              defaultVersion:
                description: The version that new sandboxes run.
                type: string
                minLength: 1
                maxLength: 63
              versions:
                type: array
                minItems: 1
                maxItems: 16
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [name]
                items:
                  type: object
                  required: [name]
                  properties:
                    name: {type: string, minLength: 1, maxLength: 63}
                    state: {type: string, enum: [Enabled, Disabled], default: Enabled, maxLength: 16}
                    assets:
                      description: By architecture, and then by name.
                      type: object
                      maxProperties: 2
                      x-kubernetes-validations:
                      - rule: self.all(arch, arch in ['amd64', 'arm64'])
                        message: an architecture is amd64 or arm64
                      additionalProperties:
                        type: object
                        maxProperties: 8
                        additionalProperties:
                          type: object
                          required: [url, sha256]
                          properties:
                            url: {type: string, maxLength: 2048, pattern: '^[a-z][a-z0-9]*://\S+$'}
                            sha256: {type: string, pattern: "^[0-9a-f]{64}$"}
