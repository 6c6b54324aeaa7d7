//! Sandboxes: gVisor or a microVM, and the namespaces, mounts and cgroups around it.
//!
//! A sandbox is used once: prepared, then started or restored, then destroyed. It outlives this
//! process, and [`Host::adopt`] takes it up again. Everything it holds in the kernel hangs from its
//! directory (a pinned mount namespace) or its cgroup, so removing those two leaves nothing behind.

pub mod bundle;
mod cgroup;
mod disk;
pub mod doctor;
mod driver;
mod guest;
mod gvisor;
mod headroom;
mod host;
mod microvm;
mod mounts;
pub mod network;
mod place;
pub mod runsc;
mod runtime;
mod sandbox;
mod spec;

pub use cgroup::CpuTime;
pub use disk::{Disk, Tree};
pub use guest::{CallFailure, CallInput, OUTPUT_BUFFER, Replies};
pub use hibernal_guest::{Incarnation, Kind as WorkloadKind, Workload};
pub use host::Host;
pub use microvm::{Assets, Monitor, MonitorKind};
pub use network::Network;
pub use runtime::{RETIRED, Runtime, RuntimeId, RuntimeSource, Runtimes};
pub use sandbox::{End, Greeted, Sandbox, Usage};
pub use spec::{
    ContainerLimits, ContainerSpec, Limits, MEMORY_OVERHEAD, MEMORY_OVERHEAD_PER_GIB, Mount, Spec,
    VolumeSource,
};

/// For directories that hold what workloads wrote, setuid programs among it.
pub fn create_private_dir(dir: &std::path::Path) -> std::io::Result<()> {
    std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700).recursive(true).create(dir)
}

/// Runs file system or namespace work off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and will drop this task too.
        Err(_) => std::future::pending().await,
    }
}
