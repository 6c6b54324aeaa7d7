//! The control plane: resources, the actor lifecycle and golden builds.
//!
//! One operation runs on an actor at a time, under its lock and detached from its caller. It records
//! its intent, acts on the node, and records the outcome; whoever next takes the lock of an actor that
//! was left between the two settles it. Events hurry that, and `upkeep` guarantees it.

mod access;
mod actors;
mod alarms;
mod api;
mod atespaces;
mod attached;
mod bulk;
mod check;
mod clones;
mod collector;
mod egress;
mod errors;
mod figures;
mod fleet;
mod golden;
mod history;
mod identity;
mod image_templates;
mod journal;
mod keys;
mod launch;
mod lifecycle;
mod locks;
mod logs;
mod members;
mod oracle;
mod paging;
mod policies;
mod quotas;
mod replicas;
mod runtimes;
mod settings;
mod templates;
mod upkeep;
mod uploads;
mod volumes;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::admit::Gates;
use hibernal_api::ate::{ObjectRef, Quota};
use hibernal_store::{Record, Store};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::Status;
use tracing::Instrument;

pub use crate::access::{AccessConfig, CONTROLLER_SPIFFE_ID, JwtProviders, ServiceAccounts};
pub use crate::api::{Api, Endpoint};
pub use crate::egress::Providers;
use crate::errors::{OnRecord, Result};
pub use crate::fleet::{BUILT_IN as BUILT_IN_WORKER, Nodes};
pub use crate::keys::KeyFile;
use crate::locks::Locks;
pub use crate::members::LONGEST_CERTIFICATE;
pub use crate::volumes::VolumeConfig;

/// The longest that a caller waits. The operation itself goes on.
const CALL_TIMEOUT: Duration = Duration::from_mins(10);

pub struct Config {
    /// The URL under which snapshots go, unless their template names another.
    pub storage: String,
    /// The other URLs under which a template may put its snapshots.
    pub allowed_storage: Vec<String>,
    pub key_file: std::path::PathBuf,
    /// Nothing is collected while another process holds a lock on this file.
    pub backup_lock: Option<std::path::PathBuf>,
    pub gates: Gates,
    /// With none, the built-in worker matches every selector.
    pub worker_labels: BTreeMap<String, String>,
    pub access: AccessConfig,
    /// An https origin: the `iss` of actors' JWTs.
    pub issuer: String,
    pub providers: Providers,
    pub volumes: VolumeConfig,
    pub default_quota: Quota,
}

pub struct Control {
    config: Config,
    store: Store,
    fleet: fleet::Fleet,
    members: members::Members,
    replicas: replicas::Replicas,
    keys: keys::Keys,
    goldens: templates::Goldens,
    access: access::Access,
    epochs: egress::Epochs,
    signers: identity::Signers,
    quotas: quotas::Quotas,
    locks: Locks,
    policies: policies::Policies,
    uploads: uploads::Uploads,
    launches: launch::Launches,
    audiences: journal::Audiences,
    wakes: figures::Wakes,
    /// By template uid.
    builds: Mutex<HashMap<String, Arc<golden::Build>>>,
    build_ended: Notify,
    collector: collector::Collector,
    stopping: CancellationToken,
    stopped: CancellationToken,
    operations: TaskTracker,
}

impl Control {
    /// With a node of its own, it returns once whatever an earlier server left unfinished is settled.
    pub async fn start(config: Config, store: Store, nodes: Nodes) -> Result<Arc<Self>> {
        let lease = if let Nodes::Cluster { lease, .. } = nodes { Some(lease) } else { None };
        let notices = store.notices();
        let control = Arc::new(Self {
            members: Default::default(),
            replicas: replicas::Replicas::new(lease.is_some()),
            keys: keys::Keys::load(config.key_file.clone(), &store).await?,
            access: access::Access::new(),
            epochs: Default::default(),
            goldens: Default::default(),
            signers: Default::default(),
            quotas: quotas::Quotas::new(),
            policies: Default::default(),
            uploads: Default::default(),
            launches: Default::default(),
            audiences: Default::default(),
            wakes: Default::default(),
            stopped: CancellationToken::new(),
            config,
            locks: Locks::new(store.clone(), lease.is_some()),
            store,
            fleet: fleet::Fleet::new(nodes),
            builds: Mutex::default(),
            build_ended: Notify::new(),
            collector: Default::default(),
            stopping: CancellationToken::new(),
            operations: TaskTracker::new(),
        });
        match control.fleet.own() {
            Some(node) => control.register_own(&**node).await?,
            None => control.survey().await?,
        }
        control.load_signers().await?;
        if control.fleet.own().is_some() {
            control.adopt_own().await?;
            control.catch_up().await?;
        } else {
            control.keep_in_touch(notices);
        }
        control.start_upkeep(lease);
        Ok(control)
    }

    /// Ends the operations under way, and then suspends the actors of its own node, if it has one.
    pub async fn shutdown(self: &Arc<Self>) {
        self.stopping.cancel();
        self.operations.close();
        self.operations.wait().await;
        if let Some(node) = self.fleet.own() {
            self.suspend_all(node.instances().await.unwrap_or_default()).await;
            self.upload_all().await;
        }
        self.collect_briefly().await;
        self.stopped.cancel();
        self.store.close().await;
    }

    /// Runs an operation to its end, even if its caller goes away.
    async fn detached<T, F>(self: &Arc<Self>, operation: impl FnOnce(Arc<Self>) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let _counted = self.operations.token();
        if self.stopping.is_cancelled() {
            return Err(errors::stopping());
        }
        let operation = self.operations.spawn(operation(self.clone()).in_current_span());
        match tokio::time::timeout(CALL_TIMEOUT, operation).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(errors::panicked()),
            Err(_) => Err(Status::deadline_exceeded("the operation is still under way")),
        }
    }

    async fn find<R: Record>(&self, name: &ObjectRef) -> Result<Option<R>> {
        self.store.get(name).await.on::<R>(name)
    }

    /// The object that a call is about.
    async fn addressed<R: Record>(&self, name: &ObjectRef) -> Result<R> {
        self.find(name).await?.ok_or_else(|| Status::not_found(errors::missing::<R>(name)))
    }

    /// An object that a call's object refers to.
    async fn referenced<R: Record>(&self, name: &ObjectRef) -> Result<R> {
        self.find(name).await?.ok_or_else(|| Status::failed_precondition(errors::missing::<R>(name)))
    }

    async fn create<R: Record>(&self, record: R) -> Result<R> {
        self.create_with::<R, R>(record, None).await
    }

    /// Both, or neither.
    async fn create_with<R: Record, A: Record>(&self, mut record: R, mut attached: Option<A>) -> Result<R> {
        let name = record.reference();
        match self.store.create_together(std::slice::from_mut(&mut record), attached.as_mut_slice()).await {
            Err(hibernal_store::Error::Dangling) => {
                let atespace = ObjectRef { atespace: String::new(), name: name.atespace.clone() };
                self.referenced::<hibernal_api::ate::Atespace>(&atespace).await?;
                Err(hibernal_store::Error::Dangling).on::<R>(&name)
            }
            created => created.on::<R>(&name).map(|()| record),
        }
    }

    async fn update<R: Record>(&self, old: &R, change: impl FnOnce(&mut R)) -> Result<R> {
        self.store.update(old, None, change).await.on::<R>(&old.reference())
    }

    async fn delete<R: Record>(&self, old: &R) -> Result<()> {
        self.store.delete(old).await.on::<R>(&old.reference())
    }
}

/// More than the cores, because a capture also waits for the disk.
fn saves_at_once() -> usize {
    2 * hibernal_api::cores()
}
