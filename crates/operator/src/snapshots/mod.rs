//! GKE's `podsnapshot.gke.io` resources, served elsewhere: an agent on each node, and a wrapper round `runsc`.
//!
//! An agent takes the snapshots of its own node's Pods, and tells the wrapper which Pods to restore. One
//! agent leads as well, and does the `upkeep` that belongs to no node. Everything here runs on one task.

mod calls;
mod checkpoint;
mod containerd;
mod fit;
mod policy;
mod record;
mod reporting;
mod resources;
mod restoring;
mod runsc;
mod store;
mod taking;
mod upkeep;
mod wrapper;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use hibernal_api::weak_map::WeakMap;
use hibernal_snapshot::Pin;
use kube::runtime::watcher::Config;
use kube::{Client, ResourceExt};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{Mutex, OwnedMutexGuard, Semaphore};

use self::containerd::Containerd;
use self::record::Records;
use self::resources::{POLICY, SNAPSHOT, STORAGE_CONFIG, TRIGGER, group_of};
use self::store::Store;
pub use self::wrapper::run_if_wrapper;
use crate::Operator;
use crate::machinery::cache::{Cache, Change, Grouping, Key, Object};
use crate::machinery::objects::{POD, is_deleting};
use crate::machinery::queue::{Pass, Queue};

/// Each holds a Pod's whole memory on the node's disk.
const CHECKPOINTS_AT_ONCE: usize = 2;
const FIRST_RESUMES: Duration = Duration::from_secs(5);
const TURN_RECHECK: Duration = Duration::from_millis(250);

pub struct Settings {
    pub node: String,
    pub data_dir: PathBuf,
    pub kubelet_dir: PathBuf,
    pub containerd_socket: PathBuf,
    pub cache_bytes: u64,
}

pub struct Agent {
    client: Client,
    settings: Settings,
    store: Store,
    records: Records,
    containerd: Containerd,
    builds: runsc::Builds,
    /// Only this node's.
    pods: Watched,
    triggers: Watched,
    snapshots: Watched,
    policies: Watched,
    storage_configs: Watched,
    changes: Mutex<UnboundedReceiver<Change>>,
    leads: Cell<bool>,
    /// The snapshots that this process is still making.
    unfinished: RefCell<HashSet<String>>,
    /// A Pod has one snapshot under way at a time.
    turns: WeakMap<Key, Mutex<()>>,
    /// By Pod uid. A start that the kubelet has given up on may still be filling the emptyDirs.
    starts: WeakMap<String, Mutex<()>>,
    checkpoints: Semaphore,
    /// By Pod, until `runsc` has opened them.
    images: RefCell<HashMap<String, Pin>>,
    /// Held from reading a record to writing its Pod's condition, so that an older one cannot land last.
    publishing: Mutex<()>,
    _only_agent: File,
}

struct Watched {
    cache: Cache,
    queue: Queue,
}

impl Agent {
    /// Installs the wrapper, and unwinds what an earlier agent left.
    pub async fn start(operator: &Operator, settings: Settings) -> Result<Self> {
        let (client, dir) = (operator.client.clone(), &settings.data_dir);
        let prepare = || {
            fs::create_dir_all(dir)?;
            fs::set_permissions(dir, Permissions::from_mode(0o700))?;
            let lock = File::open(dir)?;
            lock.try_lock().context("another agent has it")?;
            wrapper::install(dir)?;
            anyhow::Ok((lock, Records::create(dir)?))
        };
        let (lock, records) = prepare().with_context(|| format!("cannot use {}", dir.display()))?;
        // First, since it needs no API server. No Pod starts meanwhile, and each one's pass tries again.
        let _ = tokio::time::timeout(FIRST_RESUMES, checkpoint::resume_paused(&records)).await;

        let (sender, changes) = unbounded_channel();
        let watched = |kind, by: Grouping| Watched {
            cache: Cache::new(kind, client.clone(), by, sender.clone()),
            queue: Queue::default(),
        };
        Ok(Self {
            store: Store::open(operator, &settings).await?,
            containerd: Containerd::new(&settings.containerd_socket)?,
            builds: runsc::Builds::default(),
            pods: watched(POD, |_| None),
            triggers: watched(TRIGGER, |_| None),
            snapshots: watched(SNAPSHOT, |it| Some(group_of(it))),
            policies: watched(POLICY, |_| None),
            storage_configs: watched(STORAGE_CONFIG, |_| None),
            changes: Mutex::new(changes),
            leads: Cell::default(),
            unfinished: RefCell::default(),
            turns: WeakMap::default(),
            starts: WeakMap::default(),
            checkpoints: Semaphore::new(CHECKPOINTS_AT_ONCE),
            images: RefCell::default(),
            publishing: Mutex::default(),
            _only_agent: lock,
            client,
            settings,
            records,
        })
    }

    pub async fn serve_while(&self, wanted: impl Future<Output = ()>) -> Result<()> {
        let listener = calls::listen(&self.settings.data_dir)?;
        tokio::select! {
            never = self.serve(listener) => match never {},
            () = wanted => {}
        }
        checkpoint::resume_paused(&self.records).await;
        Ok(())
    }

    /// Until it is dropped.
    pub(crate) async fn lead(&self) -> Infallible {
        struct Leading<'a>(&'a Cell<bool>);
        impl Drop for Leading<'_> {
            fn drop(&mut self) {
                self.0.set(false);
            }
        }
        self.leads.set(true);
        let _leading = Leading(&self.leads);
        self.all().into_iter().for_each(Watched::wake_all);
        std::future::pending().await
    }

    /// If the Pod's turn is taken, `waiter` gets another pass soon. Waiting in this one would hold up others.
    fn try_turn(&self, pod: &Key, queue: &Queue, waiter: Key) -> Option<OwnedMutexGuard<()>> {
        let turn = self.turns.get_or(pod.clone(), Mutex::default).try_lock_owned();
        turn.inspect_err(|_| queue.add_after(waiter, TURN_RECHECK)).ok()
    }

    async fn keep_pod(&self, pod: Object) -> Result<()> {
        self.keep_running(&pod).await?;
        self.keep_condition(&pod).await
    }

    fn all(&self) -> [&Watched; 5] {
        [&self.pods, &self.triggers, &self.snapshots, &self.policies, &self.storage_configs]
    }

    async fn serve(&self, listener: tokio::net::UnixListener) -> Infallible {
        let passes: [Pass; 5] = [
            &|it| self.keep_pod(it).boxed_local(),
            &|it| self.keep_trigger(it).boxed_local(),
            &|it| self.keep_snapshot(it).boxed_local(),
            &|it| self.keep_policy(it).boxed_local(),
            &|it| self.keep_storage_config(it).boxed_local(),
        ];
        let filled = async || {
            for it in self.all() {
                it.cache.filled().await;
            }
        };
        let (mut loops, mut changes) = (FuturesUnordered::new(), self.changes.lock().await);
        for (Watched { cache, queue }, pass) in self.all().into_iter().zip(passes) {
            let selection = match cache.kind {
                POD => Config::default().fields(&format!("spec.nodeName={}", self.settings.node)),
                _ => Config::default(),
            };
            loops.push(cache.follow(None, selection).boxed_local());
            loops.push(filled().then(move |()| queue.serve(cache, pass)).boxed_local());
        }
        let answer = async {
            filled().await;
            let pods = self.pods.cache.keys().into_iter().filter_map(|key| self.pods.cache.get(&key)?.uid());
            self.records.keep_only(&pods.collect());
            calls::serve(listener, &|call| self.answer(call).boxed_local()).await
        };
        loops.push(answer.boxed_local());
        loop {
            tokio::select! {
                biased;
                Some(change) = changes.recv() => self.wake(&change),
                Some(never) = loops.next() => match never {},
            }
        }
    }

    fn wake(&self, Change { kind, old, new }: &Change) {
        let Some(object) = new.as_ref().or(old.as_ref()) else { return };
        let gone = old.as_ref().filter(|old| new.as_ref().is_none_or(|new| new.uid() != old.uid()));
        // A report must not wake its own pass, or a fault whose text varies would never rest.
        let is_edited = gone.is_some()
            || old.as_ref().is_none_or(|old| old.metadata.generation != object.metadata.generation);
        match *kind {
            POD => {
                if let Some(uid) = gone.and_then(|pod| pod.uid()) {
                    let records = self.records.clone();
                    tokio::spawn(checkpoint::forget(records, uid.clone()));
                    self.images.borrow_mut().remove(&uid);
                }
                self.pods.queue.add(Key::of(object));
            }
            TRIGGER if is_edited => self.triggers.queue.add(Key::of(object)),
            SNAPSHOT => {
                gone.into_iter().for_each(|snapshot| self.store.forget_later(snapshot));
                let state = |it| (upkeep::reason(it), is_deleting(it));
                if is_edited || old.as_deref().map(state) != Some(state(object)) {
                    self.snapshots.queue.add(Key::of(object));
                }
            }
            POLICY if is_edited => {
                self.policies.queue.add(Key::of(object));
                let beside = |key: &Key| object.metadata.namespace.as_ref() == Some(&key.namespace);
                self.snapshots
                    .cache
                    .keys()
                    .into_iter()
                    .filter(beside)
                    .for_each(|it| self.snapshots.queue.add(it));
            }
            STORAGE_CONFIG if is_edited => {
                self.storage_configs.queue.add(Key::of(object));
                self.policies.wake_all();
            }
            _ => {}
        }
    }
}

impl Watched {
    fn wake_all(&self) {
        self.cache.keys().into_iter().for_each(|key| self.queue.add(key));
    }
}
