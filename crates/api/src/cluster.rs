//! What the control plane shares with nodes and gateways that are processes of their own.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tonic::Status;

use crate::access::{Proof, Warden};
use crate::ate;
use crate::cached::{Epoch, Validity};
use crate::egress::Authority;
use crate::hibernal::{Member, MemberRole};
use crate::names::{ActorKey, MAX_LABEL_LENGTH};
use crate::node::{ActorId, Event, Load, Node};

/// Before ROLE/NAME in a member's certificate. Such an ID is never a user's.
pub const MEMBER_ID_PREFIX: &str = "spiffe://hibernal.internal/";
/// That of the service accounts' tokens with which Pods join.
pub const TOKEN_AUDIENCE: &str = "hibernal";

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
    /// New each time. A call that lets an instance run carries it, so one that was decided on in an
    /// earlier epoch is refused, however long it or its sender was held up.
    #[prost(fixed64, tag = "4")]
    pub nonce: u64,
}

impl Registration {
    pub fn name(&self) -> &str {
        self.worker.metadata.as_ref().map_or("", |metadata| &metadata.name)
    }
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
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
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

/// What ends the answers that gateways and nodes remember.
pub struct Epochs {
    pub access: Epoch,
    /// Ends when an actor is deleted, and its links with it.
    pub links: Epoch,
    /// Ends when a port stops being public.
    pub ports: Epoch,
    pub rules: Epoch,
    pub credentials: Epoch,
}

/// All that the ingress and the egress ask of a control plane in another process.
#[async_trait]
pub trait Oracle: Router + Warden + Authority + Registry {
    fn epochs(&self) -> Epochs;

    /// Whether the proof is that of somebody who may read metrics.
    async fn admit_viewer(&self, proof: Proof<'_>) -> Result<Validity, Status>;

    /// E2B sandboxes' tokens are derived from it.
    fn e2b_key(&self) -> [u8; 32];
}

/// Reaches nodes in other processes.
pub trait NodeDialer: Send + Sync + 'static {
    /// It is cheap, and shares one connection for each node. `fence` is the version of the record of the
    /// actor that the calls are about, so that a control plane that has lost the actor's lock loses here too.
    fn node(&self, registration: &Registration, fence: i64) -> Arc<dyn Node>;
}

/// The Pod that a service account's token is bound to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodAccount {
    pub namespace: String,
    pub account: String,
    pub pod: String,
    pub pod_uid: String,
}

impl PodAccount {
    /// A label, which a later Pod of the same name does not share.
    pub fn member_name(&self) -> String {
        let suffix: String = self.pod_uid.chars().filter(char::is_ascii_alphanumeric).take(8).collect();
        let stem: String = self.pod.chars().take(MAX_LABEL_LENGTH - 1 - suffix.len()).collect();
        format!("{}-{suffix}", stem.replace('.', "-"))
    }
}

#[async_trait]
pub trait TokenReviewer: Send + Sync + 'static {
    /// UNAUTHENTICATED unless the token is good, is for [`TOKEN_AUDIENCE`] and is bound to a Pod.
    async fn review(&self, token: &str) -> Result<PodAccount, Status>;
}

/// A request for a member's certificate. Any one of its proofs will do.
pub struct Application {
    pub role: MemberRole,
    pub name: String,
    /// The new public key: a point on P-256.
    pub key: Vec<u8>,
    /// A message that holds the new key, and the present key's signature of it.
    pub endorsement: (Vec<u8>, Vec<u8>),
    pub join_token: String,
    /// What its service account's token proved, if it had one.
    pub pod: Option<PodAccount>,
}

/// The control plane's list of members.
#[async_trait]
pub trait Roll: Send + Sync + 'static {
    /// Binds the member's name to the new key. It is safe to repeat.
    async fn enrol(&self, application: Application) -> Result<Member, Status>;

    /// PERMISSION_DENIED if it has been expelled, or another has taken its name.
    async fn member(&self, role: MemberRole, name: &str, uid: &str) -> Result<Member, Status>;
}
