# Fill in the image first: IMAGE=... envsubst < template.yaml | hibernal create actor-template --wait -f -
metadata:
  atespace: demo
  name: counter
containers:
- name: agent
  image: ${IMAGE}
  wakeupProbe:
    httpGet:
      path: /readyz
      port: 80
    timeoutSeconds: 60
  volumeMounts:
  - name: data
    mountPath: /data
  - name: identity
    mountPath: /run/ate
volumes:
- name: data
  durableDir: {}
- name: identity
  systemInfo:
    dataSources:
    - actorMetadata:
        items:
        - field: ACTOR_METADATA_FIELD_NAME
          path: name
        - field: ACTOR_METADATA_FIELD_ATESPACE
          path: atespace
        - field: ACTOR_METADATA_FIELD_UID
          path: uid
resources:
  limits:
    cpuMillicores: 2000
    memoryBytes: 1Gi
