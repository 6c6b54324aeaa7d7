# Paths are from the repository's root, whose package.json is this package's manifest.
version: v2
clean: true
inputs:
- directory: crates/api/proto
  paths: [crates/api/proto/hibernal, crates/api/proto/substrate/ateapi]
plugins:
- local: protoc-gen-es
  # The plugin is slow to start, so it is run once and not for each directory.
  strategy: all
  out: sdk/typescript/src/gen
  opt: [target=ts, import_extension=js, json_types=true]
