//! The node as the control plane and the ingress see it.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use hibernal_api::entrance::{Directory, Entrance};
use hibernal_api::names::ActorKey;
use hibernal_api::node::{
    ActorId, Description, Instance, Node, OnProgress, Origin, Stop, Template, WakeError, WakeRequest,
};
use hibernal_api::{ate, hibernal};
use hibernal_sandbox::{MEMORY_OVERHEAD, MEMORY_OVERHEAD_PER_GIB, blocking};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::codegen::BoxStream;

use crate::launch::Launch;
use crate::wake::{failed, unfit};
use crate::{LocalNode, images, machine};

#[async_trait]
impl Node for LocalNode {
    fn describe(&self) -> Description {
        let runtime = ate::WorkerSandboxRuntime {
            version: Some(machine::describe_runtime(&self.machine.runtimes.current().id)),
            actor_overhead: Some(ate::RuntimeOverhead {
                memory_bytes: MEMORY_OVERHEAD.cast_signed(),
                memory_bytes_per_gib: MEMORY_OVERHEAD_PER_GIB.cast_signed(),
            }),
        };
        Description {
            name: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            capacity: ate::WorkerResources {
                cpu_millicores: machine::cores() as i64 * 1000,
                memory_bytes: machine::memory_bytes().cast_signed(),
                actors: self.max_actors.try_into().unwrap_or(i32::MAX),
            },
            sandbox_class: ate::WorkerSandboxClass {
                sandbox_class: machine::SANDBOX_CLASS.into(),
                default_runtime: Some(runtime),
                restorable_runtimes: Vec::new(),
            },
        }
    }

    fn instance(&self, actor: &ActorId) -> Option<Instance> {
        Some(self.running(actor)?.describe())
    }

    fn instances(&self) -> Vec<Instance> {
        self.instances.read().values().map(|running| running.describe()).collect()
    }

    async fn next_crash(&self) -> ActorId {
        self.crashes.lock().await.recv().await.expect("the node holds a sender")
    }

    async fn wake(&self, request: WakeRequest) -> Result<Instance, WakeError> {
        self.wake_up(request).await
    }

    async fn capture(
        &self,
        actor: &ActorId,
        uri: &str,
        fidelity: ate::SnapshotFidelity,
    ) -> Result<(), Status> {
        let running = self.running(actor).ok_or_else(not_running)?;
        self.take_snapshot(&running, uri, fidelity).await.map_err(failed)
    }

    async fn carry_on(&self, actor: &ActorId) -> Result<(), Status> {
        let running = self.running(actor).ok_or_else(not_running)?;
        self.release(&running).await.map_err(failed)
    }

    async fn stop(&self, actor: &ActorId, how: Stop) {
        self.end(actor, how).await;
    }

    async fn verify_golden(&self, template: &Template, cancel: &CancellationToken) -> Result<(), Status> {
        let launch = Launch::plan(&self.machine, template.clone(), &Origin::Template).await.map_err(unfit)?;
        self.pool.prove(&launch, cancel).await.map_err(failed)
    }

    async fn warm(&self, template: &Template) -> Result<(), Status> {
        let launch = Launch::plan(&self.machine, template.clone(), &Origin::Template).await.map_err(unfit)?;
        self.pool.want_spares(&launch);
        self.pool.want_prepared(&launch);
        Ok(())
    }

    async fn cool(&self, template_uid: &str) {
        self.pool.cool(template_uid).await;
    }

    async fn remove_stored(&self, uri: &str) -> Result<(), Status> {
        let (dir, id) = (machine::snapshot_dir(uri).map_err(failed)?, machine::snapshot_id(uri).to_owned());
        let machine = self.machine.clone();
        blocking(move || {
            machine.bases.remove(&id).map_err(failed)?;
            machine.snapshots.remove(&dir).map_err(failed)
        })
        .await
    }

    async fn pull_image(&self, reference: &str, progress: OnProgress<'_>) -> Result<hibernal::Image, Status> {
        images::pull(&self.machine.images, reference, progress).await
    }

    async fn import_image(
        &self,
        name: Option<String>,
        archive: BoxStream<Bytes>,
    ) -> Result<Vec<hibernal::Image>, Status> {
        images::import(self.machine.images.clone(), name, archive).await
    }

    fn logs(&self, actor: &ActorId, request: hibernal::StreamLogsRequest) -> BoxStream<hibernal::LogBatch> {
        self.logs.stream(&actor.uid, request)
    }
}

impl Directory for LocalNode {
    fn entrance(&self, actor: &ActorKey) -> Option<Arc<Entrance>> {
        Some(self.instances.read().get(actor)?.entrance.clone())
    }
}

fn not_running() -> Status {
    Status::failed_precondition("it has no sandbox on its worker")
}
