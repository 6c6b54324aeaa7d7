//! What the control plane shares with nodes and gateways that are processes of their own.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tonic::Status;

use crate::ate;
use crate::names::ActorKey;
use crate::node::{ActorId, Event, Load, Node};

/// What a node says of itself.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Registration {
    /// Its name, Pod and labels, and of its status the capacity, sandbox class and addresses.
    #[prost(message, required, tag = "1")]
    pub worker: ate::Worker,
    /// HOST:PORT, where the control plane calls it.
    #[prost(string, tag = "2")]
    pub address: String,
    /// HOST:PORT, where gateways send it requests.
    #[prost(string, tag = "3")]
    pub relay: String,
}

/// A lease, which a node counts from before it asked.
#[derive(Clone, Debug)]
pub struct Terms {
    pub epoch: i64,
    pub duration: Duration,
    /// As for [`Node::trust`].
    pub gateway_cas: Vec<String>,
    /// The URL under which the cluster keeps imported images and runtimes.
    pub storage: String,
}

/// The control plane, to a node. The caller has checked that the node is the worker named.
#[async_trait]
pub trait Registry: Send + Sync + 'static {
    /// Begins a new epoch. The control plane then tells each instance to carry on or to stop, so the
    /// node must be taking calls.
    async fn register(&self, registration: Registration, load: Load) -> Result<Terms, Status>;

    /// FAILED_PRECONDITION if the epoch no longer stands: the node must then register again, and keep
    /// what it has fenced so until each instance is told to carry on.
    async fn renew(&self, worker: &str, epoch: i64, load: Load) -> Result<Terms, Status>;

    /// Returns once the event has been dealt with. It is refused unless the actor is on that worker.
    async fn hear(&self, worker: &str, actor: ActorId, event: Event) -> Result<(), Status>;

    /// Drains the worker. Call it until it says `true`: the worker then has no actor and no snapshot's
    /// only copy, and has been removed. The node must go on renewing until then, and not after.
    async fn leave(&self, worker: &str) -> Result<bool, Status>;

    /// PERMISSION_DENIED unless the actor is on that worker.
    async fn check_hosts(&self, worker: &str, actor: &ActorId) -> Result<(), Status>;
}

/// Where an actor is running.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub worker: String,
    pub relay: String,
}

#[async_trait]
pub trait Router: Send + Sync + 'static {
    /// Wakes the actor as [`crate::entrance::Waker`] does. For one that is RUNNING on a node that the
    /// control plane cannot reach, it still gives that node, which the caller may be able to.
    async fn route(&self, actor: &ActorKey) -> Result<Route, Status>;
}

/// Reaches nodes in other processes.
pub trait NodeDialer: Send + Sync + 'static {
    /// It is cheap, and shares one connection for each node. `fence` is the version of the record of the
    /// actor that the calls are about, so that a control plane that has lost the actor's lock loses here too.
    fn node(&self, worker: &str, address: &str, fence: i64) -> Arc<dyn Node>;
}
