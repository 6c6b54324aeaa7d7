//! The node as the control plane and the ingress see it.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use hibernal_api::entrance::{Directory, Entrance};
use hibernal_api::gate::Pass;
use hibernal_api::names::ActorKey;
use hibernal_api::node::{
    Activity, ActorId, CaptureRequest, Captured, Description, Event, GuestCall, Instance, Introduction, Node,
    OnProgress, Origin, Place, SnapshotRef, Stop, Template, WakeError, WakeRequest,
};
use hibernal_api::{ate, hibernal};
use hibernal_sandbox::{MEMORY_OVERHEAD, MEMORY_OVERHEAD_PER_GIB, blocking};
use hibernal_telemetry::metrics::METRICS;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::codegen::BoxStream;
use tracing::Instrument;

use crate::errors::{failed, not_running};
use crate::launch::Launch;
use crate::{LocalNode, identity, images, machine};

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
                cpu_millicores: hibernal_api::cores() as i64 * 1000,
                memory_bytes: machine::memory_bytes().cast_signed(),
                actors: self.room.most_actors.try_into().unwrap_or(i32::MAX),
            },
            sandbox_class: ate::WorkerSandboxClass {
                sandbox_class: machine::SANDBOX_CLASS.into(),
                default_runtime: Some(runtime),
                restorable_runtimes: Vec::new(),
            },
        }
    }

    fn is_short_of_memory(&self) -> bool {
        self.pool.is_squeezed()
    }

    fn instance(&self, actor: &ActorId) -> Option<Instance> {
        Some(self.running(actor)?.describe())
    }

    fn instances(&self) -> Vec<Instance> {
        self.instances.read().values().map(|running| running.describe()).collect()
    }

    async fn next_event(&self) -> (ActorId, Event) {
        self.unheard.lock().await.recv().await.expect("the node holds a sender")
    }

    fn activity(&self, actor: &ActorId) -> Option<Activity> {
        Some(self.running(actor)?.activity())
    }

    fn tier(&self, actor: &ActorId, snapshot: Option<&str>) -> ate::Tier {
        match (self.running(actor), snapshot) {
            (Some(running), _) if running.meter.lock().frozen_since.is_some() => ate::Tier::Frozen,
            (Some(_), _) => ate::Tier::Running,
            (None, Some(snapshot)) => self.tier_at_rest(actor, snapshot),
            (None, None) => ate::Tier::Unspecified,
        }
    }

    async fn wake(&self, request: WakeRequest) -> Result<Instance, WakeError> {
        self.wake_up(request).await
    }

    fn introduce(&self, actor: &ActorId, introduction: &Introduction) -> Result<(), Status> {
        identity::introduce(introduction, &self.running(actor).ok_or_else(not_running)?.sandbox)
            .map_err(failed)
    }

    fn admit(&self, actor: &ActorKey) -> Option<Pass> {
        self.entrance(actor)?.admit()
    }

    async fn call(&self, actor: &ActorKey, pass: Pass, call: GuestCall) -> Result<BoxStream<Bytes>, Status> {
        self.call_guest(actor, pass, call).await
    }

    async fn usage(&self, wanted: &(dyn for<'a> Fn(&'a ActorKey) -> bool + Sync)) -> Vec<hibernal::Usage> {
        let mut picked: Vec<_> =
            self.instances.read().values().filter(|it| wanted(&it.actor.key)).cloned().collect();
        picked.sort_by(|a, b| a.actor.key.cmp(&b.actor.key));
        blocking(move || picked.iter().filter_map(|running| running.usage()).collect()).await
    }

    async fn capture(&self, request: CaptureRequest) -> Result<Captured, Status> {
        let running = self.running(&request.actor).ok_or_else(not_running)?;
        self.take_snapshot(&running, request).await.map_err(failed)
    }

    async fn upload(&self, snapshot: &SnapshotRef) -> Result<(), Status> {
        let uploaded = self.machine.vault.upload(snapshot).instrument(tracing::info_span!("upload")).await;
        uploaded.inspect_err(|_| _ = METRICS.upload_failures.inc()).map_err(failed)
    }

    async fn carry_on(&self, actor: &ActorId) -> Result<(), Status> {
        self.running(actor).ok_or_else(not_running)?.release().await.map_err(failed)
    }

    async fn freeze(&self, actor: &ActorId, patiently: bool) -> Result<(), Status> {
        let patience = if patiently { self.drain_timeout } else { Duration::ZERO };
        self.running(actor).ok_or_else(not_running)?.freeze(patience).await
    }

    fn thaw(&self, actor: &ActorId) -> Result<(), Status> {
        self.running(actor).ok_or_else(not_running)?.thaw()
    }

    fn hold(&self, actor: &ActorId, name: &str, duration: Duration) -> Result<(), Status> {
        self.running(actor).ok_or_else(not_running)?.notebook.hold(name, duration)
    }

    async fn evict(
        &self,
        actor: &ActorId,
        snapshot: &SnapshotRef,
        golden: Option<&SnapshotRef>,
        tier: ate::Tier,
    ) -> Result<(), Status> {
        self.drop_copies(actor, snapshot, golden, tier).await.map_err(failed)
    }

    async fn stop(&self, actor: &ActorId, how: Stop) {
        self.end(actor, how).await;
    }

    async fn verify_golden(&self, template: &Template, cancel: &CancellationToken) -> Result<(), Status> {
        let launch =
            Launch::plan(&self.machine, template.clone(), &Origin::Template).await.map_err(failed)?;
        self.pool.prove(&launch, cancel).await.map_err(failed)
    }

    async fn warm(&self, template: &Template) -> Result<(), Status> {
        let launch =
            Launch::plan(&self.machine, template.clone(), &Origin::Template).await.map_err(failed)?;
        self.pool.want_spares(&launch);
        self.pool.want_prepared(&launch);
        launch.expand_memory().await.map_err(failed)
    }

    async fn cool(&self, template_uid: &str) {
        self.pool.cool(|uid, _| uid == template_uid).await;
    }

    async fn remove_stored(&self, uri: &str, from: Place) -> Result<(), Status> {
        self.remove_object(uri, from).await.map_err(failed)
    }

    fn keep_unsent(&self, uris: &[String]) {
        if let Err(error) = self.machine.vault.keep_unsent(uris) {
            tracing::warn!("cannot clear the outbox: {error}");
        }
    }

    async fn trim_images(&self, in_use: Vec<String>) {
        let machine = self.machine.clone();
        if let Err(error) = blocking(move || machine.images.trim(machine.image_cache, &in_use)).await {
            tracing::warn!("cannot trim the image cache: {error}");
        }
    }

    fn trust(&self, gateway_cas: Vec<String>) -> Result<(), Status> {
        self.machine.trust.replace(gateway_cas, &self.machine.runtimes).map_err(failed)?;
        self.instances.read().values().for_each(|running| running.renew_trust(&self.machine.trust));
        Ok(())
    }

    fn runtimes(&self) -> Vec<hibernal::Runtime> {
        let (runtimes, current) = (self.machine.runtimes.names(), self.machine.runtimes.current().id.names());
        runtimes
            .into_iter()
            .map(|name| hibernal::Runtime { current: current.contains(&name), name, snapshots: 0 })
            .collect()
    }

    async fn retire_runtime(&self, name: &str) -> Result<(), Status> {
        self.retire(name).await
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

    fn tell(&self, actor: &ActorId, event: &str) {
        self.logs.tell(&actor.uid, event);
    }

    fn logs(&self, actor: &ActorId, request: hibernal::StreamLogsRequest) -> BoxStream<hibernal::LogBatch> {
        self.logs.stream(&actor.uid, request)
    }
}

impl Directory for LocalNode {
    fn entrance(&self, actor: &ActorKey) -> Option<Entrance> {
        Some(self.instances.read().get(actor)?.entrance.clone())
    }
}
