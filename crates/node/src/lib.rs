//! One worker's actors.
//!
//! A wake gets a sandbox (`furnish`) from the `pool` or by a `launch`, and runs it as an `instance` once
//! the `probe`s pass. A suspend `capture`s the instance, and may leave its sandbox with the pool.

mod backup;
mod bases;
mod calls;
mod capture;
mod check;
mod chores;
mod crash;
mod desk;
mod disks;
mod errors;
mod fence;
mod fit;
mod furnish;
mod hook;
mod identity;
mod idle;
mod images;
mod instance;
mod launch;
mod logs;
mod machine;
mod notebook;
mod pool;
mod pressure;
mod probe;
mod room;
mod service;
mod shared;
mod stop;
mod stored;
mod trust;
mod usage;
mod volumes;
mod wake;
mod workload;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use hibernal_api::lease::Lease;
use hibernal_api::names::ActorKey;
use hibernal_api::node::{ActorId, Event};
pub use hibernal_snapshot::view::serve as serve_view;
use parking_lot::{Mutex, RwLock};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use crate::backup::{back_up, restore};
pub use crate::fit::saved_with;
use crate::instance::Running;
use crate::logs::Logs;
use crate::machine::Machine;
use crate::pool::Pool;
use crate::room::Room;
pub use crate::shared::share_installation;
use crate::volumes::Volumes;

type Events = mpsc::UnboundedSender<(ActorId, Event)>;

pub const RUNTIMES_DIR: &str = "runtimes";
const IMAGES_DIR: &str = "images";

pub struct Config {
    /// Canonical, and held by this process alone.
    pub data_dir: PathBuf,
    pub runtime: hibernal_sandbox::RuntimeSource,
    /// Where CSI drivers mount volumes. Absolute, and this node's alone.
    pub volume_dir: PathBuf,
    /// Its sandboxes end with it, and nodes of which that is true too have directories beside `volume_dir`.
    pub has_neighbours: bool,
    /// The part of the disk that is its own.
    pub disk: Option<u64>,
    pub images: hibernal_image::Options,
    pub egress: Arc<hibernal_egress::Egress>,
    /// A command that runs [`serve_view`] on the arguments that are added to it.
    pub view_server: fn() -> std::process::Command,
    /// In a cluster.
    pub lease: Option<Arc<Lease>>,
    pub max_actors: usize,
    /// What its sandboxes may use between them, which below stands for the machine's memory.
    pub memory: Option<u64>,
    /// The most that running actors' memory limits may add up to, over the machine's memory.
    pub overcommit: Option<f64>,
    /// The most that idle sandboxes may hold. By default a quarter of the machine's memory.
    pub pool_memory: Option<u64>,
    /// The available memory below which the node gives some back. By default a twentieth of the machine's.
    pub memory_reserve: Option<u64>,
    pub snapshot_cache: Option<u64>,
    pub image_cache: Option<u64>,
    /// How long a suspend waits for open requests.
    pub drain_timeout: Duration,
}

pub struct LocalNode {
    machine: Arc<Machine>,
    pool: Arc<Pool>,
    logs: Logs,
    volumes: Volumes,
    instances: RwLock<HashMap<ActorKey, Arc<Running>>>,
    /// Those, and the ones that are still starting.
    writers: Mutex<Vec<Weak<Running>>>,
    room: Arc<Room>,
    /// The memory of the restores that are under way.
    restoring: Arc<Room>,
    lease: Option<Arc<Lease>>,
    drain_timeout: Duration,
    events: Events,
    unheard: tokio::sync::Mutex<mpsc::UnboundedReceiver<(ActorId, Event)>>,
    closing: CancellationToken,
    watcher: TaskTracker,
}

impl LocalNode {
    /// Adopts the sandboxes that an earlier server left. They take no requests until they are told to
    /// carry on.
    pub async fn start(config: Config) -> Result<Arc<Self>> {
        let (machine, installed) = (Arc::new(Machine::open(&config)?), machine::memory_bytes());
        let offered = config.memory.unwrap_or(installed);
        let memory = offered.min(installed);
        let (events, unheard) = mpsc::unbounded_channel();
        let node = Arc::new(Self {
            pool: Pool::start(machine.clone(), config.pool_memory.unwrap_or(memory / 4)),
            machine,
            logs: Logs::new(config.data_dir.join("logs")),
            volumes: Volumes::new(config.volume_dir.clone()),
            instances: RwLock::default(),
            writers: Mutex::default(),
            restoring: Room::new(usize::MAX, None),
            room: Room::new(
                config.max_actors,
                config.overcommit.map(|ratio| (offered as f64 * ratio) as u64),
            ),
            lease: config.lease.clone(),
            drain_timeout: config.drain_timeout,
            events,
            unheard: unheard.into(),
            closing: CancellationToken::new(),
            watcher: TaskTracker::new(),
        });
        let adopted = node.machine.host.adopt().await?;
        node.machine.bases.keep_only(adopted.iter().map(|(sandbox, _)| sandbox.spec()))?;
        for (sandbox, note) in adopted {
            node.adopt(sandbox, &note).await?;
        }
        let reserve = config.memory_reserve.unwrap_or(memory / 20);
        node.watcher.spawn(node.clone().watch_resources(reserve, config.memory));
        node.watcher.spawn(node.clone().watch_disks());
        node.watcher.spawn(node.clone().tell_of_chores());
        node.watcher
            .spawn(node.closing.clone().run_until_cancelled_owned(node.clone().keep_sweeping_volumes()));
        if config.has_neighbours {
            let sweeping = volumes::neighbours::keep_sweeping(&config.volume_dir)?;
            node.watcher.spawn(node.closing.clone().run_until_cancelled_owned(sweeping));
        }
        Ok(node)
    }

    /// Removes every sandbox but those of running actors, which the next server adopts.
    pub async fn close(&self) {
        self.closing.cancel();
        self.watcher.close();
        self.watcher.wait().await;
        self.pool.close().await;
        self.machine.host.close();
    }

    fn running(&self, actor: &ActorId) -> Option<Arc<Running>> {
        self.instances.read().get(&actor.key).filter(|running| running.actor == *actor).cloned()
    }
}
