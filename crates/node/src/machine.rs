//! What every launch draws on.

use std::path::PathBuf;

use anyhow::Result;
use hibernal_api::admit::storage_directory;
use hibernal_api::ate;
use hibernal_image::ImageStore;
use hibernal_sandbox::{Host, RuntimeId, Runtimes, blocking};
use hibernal_snapshot::{Snapshot, Snapshots};
use std::sync::Arc;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::Config;
use crate::bases::Bases;

pub const SANDBOX_CLASS: &str = "gvisor";

pub struct Machine {
    pub host: Host,
    pub runtimes: Runtimes,
    pub images: ImageStore,
    pub snapshots: Snapshots,
    pub bases: Bases,
    /// Starting a sandbox is all CPU, so more at once would only make each one later.
    turns: Semaphore,
}

impl Machine {
    pub fn open(config: &Config) -> Result<Self> {
        let dir = &config.data_dir;
        hibernal_sandbox::create_private_dir(&dir.join("images"))?;
        Ok(Self {
            runtimes: Runtimes::install(dir.join(crate::RUNTIMES_DIR), &config.runsc)?,
            images: ImageStore::open(&dir.join("images"), config.images.clone())?,
            snapshots: Snapshots::default(),
            bases: Bases::open(dir.join("bases"))?,
            turns: Semaphore::new(turns()),
            host: Host::open(dir)?,
        })
    }

    /// For work that a caller is waiting on.
    pub async fn turn(&self) -> SemaphorePermit<'_> {
        self.turns.acquire().await.expect("it is never closed")
    }

    /// How many sandboxes can be made in the background now without delaying a caller.
    pub fn idle_turns(&self) -> usize {
        cores().div_ceil(2).saturating_sub(turns() - self.turns.available_permits())
    }

    pub async fn open_snapshot(self: &Arc<Self>, uri: &str) -> Result<Snapshot> {
        let (machine, dir) = (self.clone(), snapshot_dir(uri)?);
        Ok(blocking(move || machine.snapshots.open(&dir)).await?)
    }
}

pub fn snapshot_dir(uri: &str) -> Result<PathBuf> {
    Ok(storage_directory(uri)?)
}

/// A snapshot's URI ends in its id.
pub fn snapshot_id(uri: &str) -> &str {
    uri.rsplit('/').next().unwrap_or(uri)
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// One over, to fill the gaps when the others wait on the kernel.
fn turns() -> usize {
    cores() + 1
}

pub fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit)
}

pub fn describe_runtime(id: &RuntimeId) -> ate::VersionedSandboxCompat {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let attributes =
        [("architecture", architecture), ("guest_hash", &id.guest), ("sandbox_bundle_hash", &id.runsc)];
    ate::VersionedSandboxCompat {
        schema_version: hibernal_snapshot::FORMAT_VERSION.to_string(),
        attributes: attributes
            .map(|(key, value)| ate::AttributeEntry { key: key.into(), value: value.into() })
            .into(),
    }
}
