//! What the control plane asks of a node. The control plane owns every record and runs one operation at
//! a time on an actor; the node owns sandboxes, images, logs and the bytes of snapshots.
//!
//! A call's future must be polled to its end, or it may leave a sandbox behind.

use async_trait::async_trait;
use prost::bytes::Bytes;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::codegen::BoxStream;

use crate::names::ActorKey;
use crate::{ate, hibernal};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ActorId {
    pub key: ActorKey,
    pub uid: String,
}

#[derive(Clone, Debug)]
pub struct Template {
    pub uid: String,
    pub definition: ate::ActorTemplate,
    /// The URI of its golden snapshot, if it has one.
    pub golden: Option<String>,
}

/// What an instance starts from. Snapshots are named by URI.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Nothing, in order to become the golden snapshot. It takes no requests.
    GoldenBuild,
    /// The template's golden snapshot, or a cold boot if there is none.
    Template,
    /// All that one of the actor's snapshots holds.
    Snapshot(String),
    /// Only the durable directories of a snapshot that was taken under another template.
    VolumesOf(String),
}

#[derive(Clone, Debug)]
pub struct WakeRequest {
    pub actor: ActorId,
    pub template: Template,
    pub origin: Origin,
    pub cancel: CancellationToken,
}

#[derive(Debug)]
pub enum WakeError {
    /// The actor is as it was, and the wake may be tried again.
    Refused(Status),
    Crashed(Box<ate::ActorCrash>),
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// Its capture is on record.
    Suspend,
    Discard,
    /// Its logs go too.
    Delete,
}

#[derive(Clone, Debug)]
pub struct Description {
    pub name: String,
    pub capacity: ate::WorkerResources,
    pub sandbox_class: ate::WorkerSandboxClass,
}

pub type OnProgress<'a> = &'a (dyn Fn(ate::Progress) + Send + Sync);

#[async_trait]
pub trait Node: Send + Sync + 'static {
    fn describe(&self) -> Description;

    fn instance(&self, actor: &ActorId) -> Option<Instance>;

    fn instances(&self) -> Vec<Instance>;

    /// Waits for the next instance to end by itself.
    async fn next_crash(&self) -> ActorId;

    /// Returns once the probes have passed and the instance takes requests.
    async fn wake(&self, request: WakeRequest) -> Result<Instance, WakeError>;

    /// Drains and pauses an instance, and writes a checked, synced snapshot. Whether it succeeds or not,
    /// the instance then waits for `stop` or `carry_on`.
    async fn capture(
        &self,
        actor: &ActorId,
        uri: &str,
        fidelity: ate::SnapshotFidelity,
    ) -> Result<(), Status>;

    /// Lets an instance run and take requests, after a capture or after its adoption.
    async fn carry_on(&self, actor: &ActorId) -> Result<(), Status>;

    /// It never fails, and may be repeated.
    async fn stop(&self, actor: &ActorId, how: Stop);

    /// Restores the template's golden snapshot once, to prove that it can be.
    async fn verify_golden(&self, template: &Template, cancel: &CancellationToken) -> Result<(), Status>;

    /// Keeps sandboxes ready for the template's actors.
    async fn warm(&self, template: &Template) -> Result<(), Status>;

    /// Gives up the sandboxes that are kept ready for a template.
    async fn cool(&self, template_uid: &str);

    /// Removes a snapshot or a directory of them, and all that was derived from it. It may be repeated.
    async fn remove_stored(&self, uri: &str) -> Result<(), Status>;

    async fn pull_image(&self, reference: &str, progress: OnProgress<'_>) -> Result<hibernal::Image, Status>;

    async fn import_image(
        &self,
        name: Option<String>,
        archive: BoxStream<Bytes>,
    ) -> Result<Vec<hibernal::Image>, Status>;

    fn logs(&self, actor: &ActorId, request: hibernal::StreamLogsRequest) -> BoxStream<hibernal::LogBatch>;
}

impl ate::ActorTemplate {
    /// Those of its containers, and then those of its volumes.
    pub fn image_references(&self) -> impl Iterator<Item = &str> {
        let volumes =
            self.volumes.iter().filter_map(|volume| Some(volume.image.as_ref()?.reference.as_str()));
        self.containers.iter().map(|container| container.image.as_str()).chain(volumes)
    }
}
