# Every key that Agent Substrate's templates had before v1, as a story-writing agent might use them.
metadata:
  name: storyteller
  atespace: ${ATESPACE}
sandboxConfig:
  configName: stories
  sandboxClass: SANDBOX_CLASS_GVISOR
workerSelector:
  matchLabels:
    workload: stories
resources:
  limits:
  - {name: memory, quantity: 4Gi}
  - {name: cpu, quantity: "2"}
snapshotsConfig:
  storageLocation: ${LOCATION}/
  onCommit: SNAPSHOT_CONTENT_SCOPE_FULL
  onPause: SNAPSHOT_CONTENT_SCOPE_FULL
volumes:
- name: who
  systemInfo:
    dataSources:
    - actorMetadata:
        items:
        - {path: actor-atespace, field: ACTOR_METADATA_FIELD_ATESPACE}
        - {path: actor-name, field: ACTOR_METADATA_FIELD_NAME}
containers:
- name: writer
  image: ${IMAGE}
  readyz:
    timeoutSeconds: 60
    httpGet: {port: 8080, path: /readyz}
  volumeMounts:
  - {name: who, mountPath: /run/ate/metadata}
