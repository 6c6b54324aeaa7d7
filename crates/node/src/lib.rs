//! One worker's actors.
//!
//! A wake turns a request into a `launch`, gets a sandbox for it from the `pool` or makes one, and runs
//! it as an `instance` once the `probe`s pass. A suspend `capture`s the instance.

mod bases;
mod capture;
mod crash;
mod images;
mod instance;
mod launch;
mod logs;
mod machine;
mod pool;
mod probe;
mod service;
mod stop;
mod wake;
mod workload;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hibernal_api::names::ActorKey;
use hibernal_api::node::ActorId;
use parking_lot::RwLock;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::task::TaskTracker;

use crate::instance::Running;
use crate::logs::Logs;
use crate::machine::Machine;
use crate::pool::Pool;

pub const RUNTIMES_DIR: &str = "runtimes";

pub struct Config {
    /// Canonical, and held by this process alone.
    pub data_dir: PathBuf,
    pub runsc: PathBuf,
    pub images: hibernal_image::Options,
    pub max_actors: usize,
    /// The most that idle sandboxes may hold. By default a tenth of the machine's memory.
    pub pool_memory: Option<u64>,
    /// How long a suspend waits for open requests.
    pub drain_timeout: Duration,
}

pub struct LocalNode {
    machine: Arc<Machine>,
    pool: Arc<Pool>,
    logs: Logs,
    instances: RwLock<HashMap<ActorKey, Arc<Running>>>,
    /// One for each actor that may yet run.
    slots: Arc<Semaphore>,
    max_actors: usize,
    drain_timeout: Duration,
    report_crash: mpsc::UnboundedSender<ActorId>,
    crashes: tokio::sync::Mutex<mpsc::UnboundedReceiver<ActorId>>,
    /// Sandboxes on their way out.
    chores: TaskTracker,
}

impl LocalNode {
    /// Adopts the sandboxes that an earlier server left. They take no requests until they are told to
    /// carry on.
    pub async fn start(config: Config) -> Result<Arc<Self>> {
        let machine = Arc::new(Machine::open(&config)?);
        let budget = config.pool_memory.unwrap_or(machine::memory_bytes() / 10);
        let (report_crash, crashes) = mpsc::unbounded_channel();
        let node = Arc::new(Self {
            pool: Pool::start(machine.clone(), budget),
            machine,
            logs: Logs::new(config.data_dir.join("logs")),
            instances: RwLock::default(),
            slots: Arc::new(Semaphore::new(config.max_actors)),
            max_actors: config.max_actors,
            drain_timeout: config.drain_timeout,
            report_crash,
            crashes: crashes.into(),
            chores: TaskTracker::new(),
        });
        let adopted = node.machine.host.adopt().await?;
        node.machine.bases.keep_only(adopted.iter().map(|(sandbox, _)| sandbox.spec()))?;
        for (sandbox, note) in adopted {
            node.adopt(sandbox, &note).await?;
        }
        Ok(node)
    }

    /// Removes every sandbox but those of running actors, which the next server adopts.
    pub async fn close(&self) {
        self.chores.close();
        self.chores.wait().await;
        self.pool.close().await;
        self.machine.host.close();
    }

    fn running(&self, actor: &ActorId) -> Option<Arc<Running>> {
        self.instances.read().get(&actor.key).filter(|running| running.actor == *actor).cloned()
    }
}
