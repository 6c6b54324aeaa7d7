//! What every launch draws on.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::FutureExt;
use hibernal_api::{ate, cores};
use hibernal_egress::Egress;
use hibernal_image::ImageStore;
use hibernal_sandbox::{Host, RuntimeId, Runtimes};
use hibernal_snapshot::Vault;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::Config;
use crate::bases::Bases;
use crate::shared::Shared;
use crate::trust::Trust;

/// By default each cache may take the disk's size divided by this.
const CACHE_SHARE: u64 = 8;
const LARGEST_DEFAULT_CACHE: u64 = 16 << 30;
const LONGEST_TURN: Duration = Duration::from_secs(2);
pub const NEARLY_FULL_BYTES: u64 = 4 << 30;
/// Kept from actors, for the database, logs and snapshots: the disk's size divided by this, up to the next.
const RESERVED_SHARE: u64 = 40;
const MOST_RESERVED_BYTES: u64 = 256 << 20;

pub struct Machine {
    pub host: Host,
    pub runtimes: Runtimes,
    pub images: ImageStore,
    pub image_cache: u64,
    pub shared: Shared,
    pub vault: Arc<Vault>,
    pub egress: Arc<Egress>,
    pub trust: Trust,
    pub view_server: fn() -> std::process::Command,
    data_dir: PathBuf,
    pub bases: Bases,
    /// Starting a sandbox is all CPU, so more at once would only make each one later.
    turns: Arc<Semaphore>,
}

impl Machine {
    pub fn open(config: &Config) -> Result<Self> {
        let dir = &config.data_dir;
        let disk = rustix::fs::statvfs(dir)?;
        let disk_share = config.disk.unwrap_or(disk.f_blocks * disk.f_frsize) / CACHE_SHARE;
        hibernal_sandbox::create_private_dir(&dir.join(crate::IMAGES_DIR))?;
        Ok(Self {
            runtimes: Runtimes::install(dir.join(crate::RUNTIMES_DIR), &config.runtime)?,
            images: ImageStore::open(&dir.join(crate::IMAGES_DIR), config.images.clone())?,
            image_cache: config.image_cache.unwrap_or(disk_share),
            shared: Shared::default(),
            vault: Vault::new(dir, config.snapshot_cache.unwrap_or(disk_share.min(LARGEST_DEFAULT_CACHE)))?,
            egress: config.egress.clone(),
            view_server: config.view_server,
            trust: Trust::new(config.egress.roots().into()),
            data_dir: dir.clone(),
            bases: Bases::open(dir.join("bases"))?,
            turns: Arc::new(Semaphore::new(turns())),
            host: Host::open(dir)?,
        })
    }

    /// For work that a caller is waiting on. It ends by itself, so that a slow wake holds up no other.
    pub async fn turn(&self) -> DropGuard {
        let (permit, over) = (self.turns.clone().acquire_owned().await, CancellationToken::new());
        tokio::spawn(timeout(LONGEST_TURN, over.clone().cancelled_owned()).map(move |_| drop(permit)));
        over.drop_guard()
    }

    /// How many sandboxes can be made in the background now without delaying a caller.
    pub fn idle_turns(&self) -> usize {
        cores().div_ceil(2).saturating_sub(turns() - self.turns.available_permits())
    }

    pub fn describe_runtime(&self, id: &RuntimeId) -> ate::VersionedSandboxCompat {
        let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let cpu = blake3::hash(self.runtimes.cpu_features(id).join(",").as_bytes()).to_hex();
        let current = self.runtimes.current();
        let monitor = current.monitor.as_ref().filter(|_| id.class() == current.id.class());
        let monitor = monitor.map(ToString::to_string);
        let attributes = [
            ("architecture", architecture),
            ("cpu_hash", &cpu[..16]),
            ("guest_hash", &id.guest),
            ("sandbox_bundle_hash", &id.kernel),
        ];
        ate::VersionedSandboxCompat {
            schema_version: hibernal_snapshot::FORMAT_VERSION.to_string(),
            attributes: attributes
                .into_iter()
                .chain(monitor.as_deref().map(|monitor| ("monitor", monitor)))
                .map(|(key, value)| ate::AttributeEntry { key: key.into(), value: value.into() })
                .collect(),
        }
    }

    /// What actors may still write, between them.
    pub fn spare_disk_bytes(&self) -> u64 {
        // A file system with no fixed size says that it has no blocks.
        let disk = rustix::fs::statvfs(&self.data_dir).ok().filter(|disk| disk.f_blocks > 0);
        disk.map_or(u64::MAX, |disk| {
            let reserve = MOST_RESERVED_BYTES.min(disk.f_blocks * disk.f_frsize / RESERVED_SHARE);
            (disk.f_bavail * disk.f_frsize).saturating_sub(reserve)
        })
    }
}

/// One over, to fill the gaps when the others wait on the kernel.
fn turns() -> usize {
    cores() + 1
}

pub fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit)
}

/// A line of `/proc/meminfo`, in bytes.
pub fn memory_statistic(name: &str) -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
