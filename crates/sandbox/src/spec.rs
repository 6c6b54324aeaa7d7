//! What a sandbox is made from. Only an external volume is particular to one actor, so most can be made ahead.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Runtime, Tree};

/// What gVisor itself may use above a sandbox's memory limit.
pub const MEMORY_OVERHEAD: u64 = 64 << 20;
/// Page tables, for each GiB of the limit.
pub const MEMORY_OVERHEAD_PER_GIB: u64 = 8 << 20;
/// How much more a monitor and a steward may use, which they do mostly under emulation.
const MICROVM_HEADROOM: u64 = 128 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Spec {
    pub runtime: Runtime,
    /// At least one. They share a network; the first holds the sandbox up.
    pub containers: Vec<ContainerSpec>,
    pub volumes: BTreeMap<String, VolumeSource>,
    pub limits: Limits,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ContainerSpec {
    pub name: String,
    /// Overlay lower directories, top first.
    pub layers: Vec<PathBuf>,
    /// The workload's, without `CAP_`.
    pub capabilities: Vec<String>,
    pub mounts: Vec<Mount>,
    #[serde(default)]
    pub limits: ContainerLimits,
}

/// Within the sandbox's. Only a microVM can have any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ContainerLimits {
    pub cpu_millicores: Option<u64>,
    pub memory_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mount {
    pub volume: String,
    pub path: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum VolumeSource {
    /// Writable, on the sandbox's disk.
    Durable,
    /// Read-only inside; the node writes it through [`crate::Sandbox::publish`].
    Published,
    /// Read-only overlay lower directories, top first.
    Layers(Vec<PathBuf>),
    /// Writable, mounted at this path by somebody else, and in no snapshot.
    External(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Limits {
    pub cpu_millicores: u64,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub processes: u64,
}

impl VolumeSource {
    pub(crate) fn is_writable(&self) -> bool {
        matches!(self, Self::Durable | Self::External(_))
    }
}

impl Spec {
    /// The limit of its cgroup.
    pub(crate) fn most_host_memory(&self) -> u64 {
        self.limits.memory_with_overhead() + self.runtime.monitor.as_ref().map_or(0, |_| MICROVM_HEADROOM)
    }

    pub fn external_volumes(&self) -> impl Iterator<Item = &Path> {
        self.volumes.values().filter_map(|source| match source {
            VolumeSource::External(path) => Some(path.as_path()),
            _ => None,
        })
    }

    /// The trees on its disk: the durable volumes, and if asked the containers' roots.
    pub fn trees(&self, with_roots: bool) -> impl Iterator<Item = Tree<'_>> {
        let roots = self.containers.iter().filter(move |_| with_roots).map(|it| Tree::Rootfs(&it.name));
        let durable = self.volumes.iter().filter(|(_, source)| **source == VolumeSource::Durable);
        roots.chain(durable.map(|(name, _)| Tree::Volume(name)))
    }
}

impl Limits {
    pub fn memory_with_overhead(&self) -> u64 {
        self.memory_bytes + MEMORY_OVERHEAD + (self.memory_bytes >> 30) * MEMORY_OVERHEAD_PER_GIB
    }
}
