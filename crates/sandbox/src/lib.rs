//! Sandboxes: gVisor, and the namespaces, mounts and cgroups around it.
