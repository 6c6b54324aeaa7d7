//! Protos, parsed names and quantities, validation and manifests.
