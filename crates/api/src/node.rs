//! What the control plane asks of a node. The control plane owns every record and runs one operation at
//! a time on an actor; the node owns sandboxes, images, logs and the bytes of snapshots.
//!
//! A call's future must be polled to its end, or it may leave a sandbox behind.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use async_trait::async_trait;
use prost::bytes::Bytes;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::codegen::BoxStream;

use crate::fidelity::Ceiling;
use crate::names::ActorKey;
use crate::volumes::{Attachment, VolumeHost};
use crate::{ate, hibernal};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ActorId {
    pub key: ActorKey,
    pub uid: String,
}

/// 256 secret bits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Secret(pub [u8; 32]);

impl Secret {
    pub fn random() -> Self {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).expect("the system has randomness");
        Self(bytes)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Where a snapshot is, and the right to read it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotRef {
    /// It ends in the snapshot's id.
    pub uri: String,
    pub key: Secret,
}

/// Something that a record needs kept.
#[derive(Clone, Debug)]
pub enum Stored {
    /// With the URIs of the objects to read.
    Snapshot(SnapshotRef, Vec<String>),
    Image(String),
    Runtime(String),
}

/// What is wrong with each object, image or runtime that was read, or else an empty text.
pub type Verdicts = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub struct Template {
    pub uid: String,
    pub definition: ate::ActorTemplate,
    pub golden: Option<SnapshotRef>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Nothing, in order to become the golden snapshot. It takes no requests.
    GoldenBuild,
    /// The template's golden snapshot, or a cold boot if there is none.
    Template,
    /// As much of a snapshot as it holds, as fits the node, and as the template allows.
    Snapshot(SnapshotRef, Ceiling),
}

/// What a workload is told of its actor, beside its name.
#[derive(Clone, Debug, Default)]
pub struct Introduction {
    pub generation: i64,
    pub labels: BTreeMap<String, String>,
    pub parameters: BTreeMap<String, String>,
    /// For the node, which says when a timer of it has run out.
    pub policy: ate::Policy,
}

#[derive(Clone, Debug)]
pub struct WakeRequest {
    pub actor: ActorId,
    pub introduction: Introduction,
    /// Its job's, if that has completed and so must not start again.
    pub exit_code: Option<i32>,
    pub template: Template,
    pub origin: Origin,
    /// Another node might restore the memory, so this one must not drop it for its CPU, class or monitor.
    pub insists_on_memory: bool,
    /// It may be woken elsewhere once this node's lease has lapsed.
    pub fails_over: bool,
    /// With none, the template's external volumes are scratch directories.
    pub volumes: Vec<Attachment>,
    pub cancel: CancellationToken,
}

#[derive(Debug)]
pub enum WakeError {
    /// The actor is as it was, and the wake may be tried again.
    Refused(Status),
    /// As `Refused`, because the wake insists on memory that this kind of node cannot run. It says why.
    Unfit(String),
    Crashed(Box<ate::ActorCrash>),
    /// The node may have had the request, and no answer came.
    Unanswered(Status),
}

/// An actor's sandbox on a node.
#[derive(Clone, Debug)]
pub struct Instance {
    pub actor: ActorId,
    pub wake: ate::Wake,
    pub runtime: ate::ActorSandboxRuntime,
    /// Its limits, with the runtime's overhead.
    pub resources: ate::Resources,
    /// Set once it has ended by itself. It is listed until it is stopped.
    pub crash: Option<ate::ActorCrash>,
    pub holds: Vec<ate::Hold>,
    /// Its job's, once that has completed.
    pub exit_code: Option<i32>,
    /// That was before this wake.
    pub had_completed: bool,
    /// It takes no requests until `carry_on`: it was adopted, fenced, or left paused by a capture.
    pub is_waiting: bool,
    /// That of the wake that made it, unless an older server did.
    pub generation: Option<i64>,
}

/// What a node knows of an actor that its record does not.
#[derive(Clone, Debug, Default)]
pub struct Glance {
    pub tier: ate::Tier,
    pub holds: Vec<ate::Hold>,
}

/// The right to make one call to an instance's guests. A suspend waits for it.
#[async_trait]
pub trait Visit: Send {
    /// The encoded replies.
    async fn call(self: Box<Self>, call: GuestCall) -> Result<BoxStream<Bytes>, Status>;
}

/// One call of the `Workspace` service.
pub struct GuestCall {
    /// Empty for the first.
    pub container: String,
    pub method: &'static str,
    /// Its first request, encoded, without its data.
    pub request: Vec<u8>,
    /// Its data, each piece with whether it is marked as the last.
    pub input: Option<BoxStream<(Bytes, bool)>>,
    pub span: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    /// A suspend waits for it, as for a request.
    Brief,
    /// After its first reply a suspend ends it, and until then it is activity.
    Lasting,
    /// The same, but it is no activity.
    Watching,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// Its capture is on record. The node may keep the sandbox, for a wake from that very snapshot.
    Suspend,
    Discard,
    /// Its logs go too.
    Delete,
}

#[derive(Clone, Debug)]
pub struct CaptureRequest {
    pub actor: ActorId,
    pub snapshot: SnapshotRef,
    pub fidelity: ate::SnapshotFidelity,
    /// The snapshots whose data it may share. The caller keeps them alive until it is on record.
    pub golden: Option<SnapshotRef>,
    pub previous: Option<SnapshotRef>,
    pub hash_key: Secret,
    /// It is drained first, and afterwards waits for `stop` or `carry_on`, even if the capture fails.
    /// Otherwise it goes on by itself.
    pub is_last: bool,
}

#[derive(Clone, Debug)]
pub struct Captured {
    /// The URI of every object that it needs, shared ones too.
    pub objects: Vec<String>,
    /// The names of the runtimes that its memory needs.
    pub runtimes: Vec<String>,
    /// The URI and size of each object that it added.
    pub new_objects: Vec<(String, u64)>,
    /// Its job's, if that has completed.
    pub exit_code: Option<i32>,
}

#[derive(Debug)]
pub enum Event {
    Crashed,
    Completed,
    /// The workload waits to hear the id under which this was stored.
    Posted(hibernal::Event, oneshot::Sender<i64>),
    /// The workload waits to hear the snapshot's generation.
    AskedForCheckpoint(oneshot::Sender<Result<i32, Status>>),
    /// It has a chore. This is said again every few seconds, for as long as it has.
    Due,
    /// Memory is short, and this actor has been frozen the longest.
    ShouldMakeRoom,
}

/// What an instance's policy, or its workload, asks for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    Freeze,
    /// Only if no request is open.
    SuspendIdle,
    Suspend,
    Checkpoint,
}

#[derive(Clone, Debug)]
pub struct Description {
    pub name: String,
    pub capacity: ate::WorkerResources,
    pub sandbox_class: ate::WorkerSandboxClass,
}

/// What placement goes by.
#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Load {
    #[prost(int32, tag = "1")]
    pub actors: i32,
    /// Their limits, with the runtime's overhead.
    #[prost(int64, tag = "2")]
    pub memory_bytes: i64,
    #[prost(bool, tag = "3")]
    pub is_short_of_memory: bool,
    /// The uids of the templates that it has a spare of.
    #[prost(string, repeated, tag = "4")]
    pub spares: Vec<String>,
    /// The references of the images that it has lately run.
    #[prost(string, repeated, tag = "5")]
    pub images: Vec<String>,
}

pub type OnProgress<'a> = &'a (dyn Fn(ate::Progress) + Send + Sync);

/// A node in this process.
#[async_trait]
pub trait OwnNode: Node {
    fn describe(&self) -> Description;

    fn load(&self) -> Load;

    async fn next_event(&self) -> (ActorId, Event);
}

/// For a node in another process, any call may be UNAVAILABLE, and may then have had its effect or not.
/// Those that say *fenced* take turns for one actor, and are ABORTED once the node has had one with a
/// higher fence: see [`crate::cluster::NodeDialer`].
#[async_trait]
pub trait Node: Send + Sync + 'static {
    /// Fenced, so no wake or capture that was under way is still to change the answer.
    async fn instance(&self, actor: &ActorId) -> Result<Option<Instance>, Status>;

    async fn instances(&self) -> Result<Vec<Instance>, Status>;

    async fn chore(&self, actor: &ActorId) -> Result<Option<Chore>, Status>;

    /// One for each actor, which comes with the URI of its newest snapshot.
    async fn glance(&self, actors: Vec<(ActorId, Option<String>)>) -> Result<Vec<Glance>, Status>;

    /// Fenced. Returns once the probes have passed and the instance takes requests. It ends any
    /// instance that was left under the same name.
    async fn wake(&self, request: WakeRequest) -> Result<Instance, WakeError>;

    /// Fenced. Tells a running workload of a change.
    async fn introduce(&self, actor: &ActorId, introduction: &Introduction) -> Result<(), Status>;

    /// `None` unless the actor has an instance that takes requests.
    async fn visit(&self, actor: &ActorKey) -> Result<Option<Box<dyn Visit>>, Status>;

    /// An empty atespace or name stands for any.
    async fn usage(&self, atespace: &str, name: &str) -> Result<Vec<hibernal::Usage>, Status>;

    /// Fenced. Writes a checked snapshot, synced to the node's disk, where it stays until it is uploaded.
    async fn capture(&self, request: CaptureRequest) -> Result<Captured, Status>;

    /// Returns once all of the snapshot is in storage. It may be repeated.
    async fn upload(&self, snapshot: &SnapshotRef) -> Result<(), Status>;

    /// Fenced. Lets an instance that is waiting run and take requests. A frozen one stays so.
    async fn carry_on(&self, actor: &ActorId) -> Result<(), Status>;

    /// Fenced. Fails, and changes nothing, if requests stay open: at once, or if `patiently` after a drain.
    async fn freeze(&self, actor: &ActorId, patiently: bool) -> Result<(), Status>;

    /// Fenced.
    async fn thaw(&self, actor: &ActorId) -> Result<(), Status>;

    /// A duration of zero ends the hold. Holds end with their instance.
    async fn hold(&self, actor: &ActorId, name: &str, duration: Duration) -> Result<(), Status>;

    /// Drops the copies of a suspended actor that are quicker than `tier`, but nothing of `golden`.
    async fn evict(
        &self,
        actor: &ActorId,
        snapshot: &SnapshotRef,
        golden: Option<&SnapshotRef>,
        tier: ate::Tier,
    ) -> Result<(), Status>;

    /// Fenced. It fails only if the node is out of reach, and may be repeated.
    async fn stop(&self, actor: &ActorId, how: Stop) -> Result<(), Status>;

    /// Asks the CSI driver at this socket.
    async fn volume_host(&self, socket: &str) -> Result<VolumeHost, Status>;

    /// Fenced. Ends its instance, if it has one, and returns once none of its volumes is mounted.
    async fn unmount(&self, actor: &ActorId) -> Result<(), Status>;

    /// Restores the template's golden snapshot once, to prove that it can be.
    async fn verify_golden(&self, template: &Template, cancel: &CancellationToken) -> Result<(), Status>;

    /// Keeps sandboxes ready for the template's actors.
    async fn warm(&self, template: &Template) -> Result<(), Status>;

    /// Gives up the sandboxes that are kept ready for a template.
    async fn cool(&self, template_uid: &str) -> Result<(), Status>;

    /// Removes the node's copies of objects, and all that it derived from them. It may be repeated.
    async fn forget(&self, uris: &[String]) -> Result<(), Status>;

    /// The same for one object, and from storage too.
    async fn remove_stored(&self, uri: &str) -> Result<(), Status>;

    /// Drops objects that were never uploaded, are older than `grace` and are not among these: those of
    /// captures cut short.
    async fn keep_unsent(&self, uris: &[String], grace: Duration) -> Result<(), Status>;

    /// Brings the image cache within its bound, keeping at least the images with these references.
    async fn trim_images(&self, in_use: Vec<String>) -> Result<(), Status>;

    /// Gives every sandbox, now and later, the PEM certificates of the egress gateway's CAs.
    async fn trust(&self, gateway_cas: Vec<String>) -> Result<(), Status>;

    /// Their counts of snapshots are left at 0.
    async fn runtimes(&self) -> Result<Vec<hibernal::Runtime>, Status>;

    async fn retire_runtime(&self, name: &str) -> Result<(), Status>;

    /// Reads the copy that counts, past any cache. It fails only if it cannot tell.
    async fn check(&self, stored: Stored) -> Result<Verdicts, Status>;

    async fn pull_image(&self, reference: &str, progress: OnProgress<'_>) -> Result<hibernal::Image, Status>;

    async fn import_image(
        &self,
        name: Option<String>,
        archive: BoxStream<Bytes>,
    ) -> Result<Vec<hibernal::Image>, Status>;

    /// Adds a line to its lifecycle log.
    async fn tell(&self, actor: &ActorId, event: &str) -> Result<(), Status>;

    async fn logs(
        &self,
        actor: &ActorId,
        request: hibernal::StreamLogsRequest,
    ) -> Result<BoxStream<hibernal::LogBatch>, Status>;
}

/// Marks a RESOURCE_EXHAUSTED that no other actor's going would end.
#[derive(Debug, thiserror::Error)]
#[error("it would not fit even alone")]
pub struct NeverFits;

impl NeverFits {
    pub fn mark(mut refusal: Status, applies: bool) -> Status {
        if applies {
            refusal.set_source(std::sync::Arc::new(Self));
        }
        refusal
    }

    pub fn is_on(refusal: &Status) -> bool {
        std::error::Error::source(refusal).is_some_and(|source| source.is::<Self>())
    }
}
