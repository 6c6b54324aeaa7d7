//! The workers that have a node behind them, and how to reach each.
//!
//! Every replica keeps a view of them that is a moment old. That does for placing and calling. Whatever
//! takes an actor away from a worker asks the database.

mod drain;
mod leases;
mod placement;
mod reconcile;
mod registry;
mod workers;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use hibernal_api::ate::{ObjectRef, Worker, WorkerState, WorkerStatus};
use hibernal_api::cluster::{NodeDialer, Registration};
use hibernal_api::node::{Load, Node, OwnNode};
use hibernal_store::{ActorRecord, Lease, Record};
use parking_lot::{Mutex, RwLock};
use prost::Message;
use tokio::time::timeout;
use tonic::Status;

pub use self::placement::Candidates;
pub use self::workers::{assignment, show_assignment};
use crate::errors::{OnRecord, Result};
use crate::{Control, lifecycle};

pub const BUILT_IN: &str = "local";
/// For a call that the caller can do without.
const BRIEF_CALL: Duration = Duration::from_secs(2);

pub enum Nodes {
    /// The built-in worker, which needs no lease.
    Own(Arc<dyn OwnNode>),
    Cluster {
        dialer: Arc<dyn NodeDialer>,
        lease: Duration,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Live,
    /// Its lease has run out, and it may still renew it.
    Silent,
    /// Its epoch is over.
    Lost,
}

pub struct Member {
    pub worker: Worker,
    pub standing: Standing,
    registration: Registration,
    load: Load,
    /// The actors that this replica has sent it since that load, and their memory.
    sent: Mutex<(i32, i64)>,
}

pub struct Fleet {
    nodes: Nodes,
    members: RwLock<BTreeMap<String, Arc<Member>>>,
    /// So that an older reading never replaces a newer one.
    reading: tokio::sync::Mutex<()>,
    /// When this replica last compared each with its records.
    tended: Mutex<HashMap<String, Instant>>,
    /// Each with whether it is leaving.
    draining: Mutex<HashSet<(String, bool)>>,
}

impl Member {
    /// A worker that is being deleted is none.
    fn new(worker: Worker, lease: Option<&Lease>) -> Option<Self> {
        let lease = lease.filter(|_| worker.metadata().delete_time.is_none())?;
        let standing = match (lease.is_revoked, lease.has_expired) {
            (true, _) => Standing::Lost,
            (_, true) => Standing::Silent,
            _ => Standing::Live,
        };
        let registration = Registration::decode(&*lease.report).unwrap_or_default();
        let load = Load::decode(&*lease.load).unwrap_or_default();
        Some(Self { worker, standing, registration, load, sent: Mutex::default() })
    }

    pub fn name(&self) -> &str {
        &self.worker.metadata().name
    }

    pub fn epoch(&self) -> i64 {
        self.worker.status.as_ref().map_or(0, |status| status.registered_epoch)
    }

    fn state(&self) -> WorkerState {
        state(&self.worker)
    }

    /// Whether its instance of the actor is frozen for good, if it has one.
    pub fn has_fenced(&self, actor: &ActorRecord) -> bool {
        self.standing == Standing::Lost && actor.fails_over
    }
}

impl Fleet {
    pub fn new(nodes: Nodes) -> Self {
        Self {
            nodes,
            members: RwLock::default(),
            reading: Default::default(),
            tended: Mutex::default(),
            draining: Mutex::default(),
        }
    }

    pub fn own(&self) -> Option<&Arc<dyn OwnNode>> {
        if let Nodes::Own(node) = &self.nodes { Some(node) } else { None }
    }

    pub fn node(&self, member: &Member, fence: i64) -> Arc<dyn Node> {
        match &self.nodes {
            Nodes::Own(node) => node.clone(),
            Nodes::Cluster { dialer, .. } => dialer.node(&member.registration, fence),
        }
    }

    /// As this replica last saw it.
    pub fn seen(&self, worker: &str) -> Option<Arc<Member>> {
        self.members.read().get(if self.own().is_some() { BUILT_IN } else { worker }).cloned()
    }

    pub fn live(&self) -> Vec<Arc<Member>> {
        self.members.read().values().filter(|it| it.standing == Standing::Live).cloned().collect()
    }

    /// For a call that the caller can do without: `None` unless the worker answers soon, and well.
    pub async fn ask<T, F: Future<Output = Result<T>>>(
        &self,
        worker: &str,
        fence: i64,
        call: impl FnOnce(Arc<dyn Node>) -> F,
    ) -> Option<T> {
        let member = self.seen(worker).filter(|it| it.standing == Standing::Live)?;
        let call = call(self.node(&member, fence));
        if self.own().is_some() { call.await.ok() } else { timeout(BRIEF_CALL, call).await.ok()?.ok() }
    }

    /// Calls every live node at once.
    pub async fn each<T, F: Future<Output = Result<T>>>(
        &self,
        call: impl Fn(Arc<dyn Node>) -> F,
    ) -> Vec<Result<T>> {
        let calls: Vec<_> = self.live().iter().map(|member| call(self.node(member, 0))).collect();
        join_all(calls).await
    }
}

impl Control {
    pub(crate) async fn survey(&self) -> Result<()> {
        let _reading = self.fleet.reading.lock().await;
        let workers = self.store.all::<Worker>().await.or_internal()?;
        let found: Vec<_> = if self.fleet.own().is_some() {
            let built_in = workers.into_iter().filter(|it| it.metadata().name == BUILT_IN);
            let (registration, load, sent) = Default::default();
            let member = |worker| Member { worker, standing: Standing::Live, registration, load, sent };
            built_in.into_iter().next().map(member).into_iter().collect()
        } else {
            let leases = self.store.leases().await.or_internal()?;
            let leases: HashMap<_, _> = leases.iter().map(|lease| (lease.worker.as_str(), lease)).collect();
            let member = |worker: Worker| {
                let lease = leases.get(worker.metadata().name.as_str()).copied();
                Member::new(worker, lease)
            };
            workers.into_iter().filter_map(member).collect()
        };
        let mut members = self.fleet.members.write();
        for member in &found {
            if let Some(old) = members.get(member.name()).filter(|old| old.load == member.load) {
                *member.sent.lock() = *old.sent.lock();
            }
        }
        *members = found.into_iter().map(|member| (member.name().to_owned(), Arc::new(member))).collect();
        self.fleet.tended.lock().retain(|name, _| members.contains_key(name));
        Ok(())
    }

    /// `None` if it has been deleted. That, and any standing but `Live`, is the database's word.
    pub(crate) async fn member(&self, worker: &str) -> Result<Option<Arc<Member>>> {
        if let Some(live) = self.fleet.seen(worker).filter(|it| it.standing == Standing::Live) {
            return Ok(Some(live));
        }
        let Some(record) = self.find(&global(worker)).await? else { return Ok(None) };
        Ok(Member::new(record, self.store.lease(worker).await.or_internal()?.as_ref()).map(Arc::new))
    }

    pub(crate) async fn node_at(&self, worker: &str, fence: i64) -> Result<Arc<dyn Node>> {
        match self.member(worker).await? {
            Some(member) if member.standing != Standing::Lost => Ok(self.fleet.node(&member, fence)),
            Some(_) => Err(Status::unavailable(format!(
                "worker {worker} has stopped answering; wait for it, or delete it if it is dead"
            ))),
            None => Err(Status::failed_precondition(format!("worker {worker} has been deleted"))),
        }
    }

    /// The node that it is on, or was last on.
    pub(crate) async fn host(&self, actor: &ActorRecord) -> Result<Arc<dyn Node>> {
        self.node_at(home(actor), actor.metadata().version).await
    }

    /// Adds a line to its lifecycle log, if that is within reach.
    pub(crate) async fn tell(&self, actor: &ActorRecord, event: &str) {
        let tell = |node: Arc<dyn Node>| async move { node.tell(&lifecycle::id(actor)?, event).await };
        self.fleet.ask(home(actor), 0, tell).await;
    }
}

/// The worker that it is on, or was last on. Empty if it has never run.
pub fn home(actor: &ActorRecord) -> &str {
    actor.worker().or(actor.visited.last()).map_or("", String::as_str)
}

fn global(name: &str) -> ObjectRef {
    ObjectRef { atespace: String::new(), name: name.into() }
}

fn state(worker: &Worker) -> WorkerState {
    worker.status.as_ref().map_or(WorkerState::Unspecified, WorkerStatus::state)
}
