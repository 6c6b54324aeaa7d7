apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: csidriverconfigs.ate.dev
spec:
  group: ate.dev
  scope: Cluster
  names:
    {kind: CSIDriverConfig, listKind: CSIDriverConfigList, plural: csidriverconfigs, singular: csidriverconfig}
  versions:
  - name: v1
    served: true
    storage: true
    additionalPrinterColumns:
    - {name: Driver, type: string, jsonPath: .spec.driverName}
    - {name: Endpoint, type: string, jsonPath: .spec.controllerEndpoint}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: How the control plane and workers reach a CSI driver, for external volumes.
        type: object
        required: [spec]
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          spec:
            type: object
            required: [driverName, controllerEndpoint]
            properties:
              driverName:
                description: The provisioner of the StorageClasses that it serves.
                type: string
                maxLength: 63
                pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
              controllerEndpoint:
                type: string
                maxLength: 2048
                x-kubernetes-validations:
                - rule: self.matches('^(tcp://|dns:///|unix://).+')
                  message: it must begin with tcp://, dns:/// or unix://
              nodeSocketOverride:
                description: The default is unix:///var/lib/kubelet/plugins/DRIVER/csi.sock.
                type: string
                maxLength: 2048
                x-kubernetes-validations:
                - rule: self.matches('^unix://.+')
                  message: it must begin with unix://
              tls:
                description: For the controller's endpoint.
                type: object
                properties:
                  enabled: {type: boolean}
                  usePodIdentity: {type: boolean}
                  serverName: {type: string, maxLength: 253}
