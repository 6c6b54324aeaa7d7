//! The node as the control plane and the ingress see it.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use hibernal_api::entrance::{Directory, Entrance};
use hibernal_api::names::ActorKey;
use hibernal_api::node::{
    ActorId, CaptureRequest, Captured, Chore, Description, Event, Glance, Instance, Introduction, Load, Node,
    OnProgress, Origin, OwnNode, SnapshotRef, Stop, Stored, Template, Verdicts, Visit, WakeError,
    WakeRequest,
};
use hibernal_api::volumes::VolumeHost;
use hibernal_api::{ate, hibernal};
use hibernal_csi::NodePlugin;
use hibernal_sandbox::{MEMORY_OVERHEAD, MEMORY_OVERHEAD_PER_GIB, blocking};
use hibernal_telemetry::metrics::METRICS;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::codegen::BoxStream;
use tracing::Instrument;

use crate::errors::{failed, not_running};
use crate::launch::Launch;
use crate::volumes::Mounted;
use crate::{LocalNode, calls, identity, images, machine};

#[async_trait]
impl OwnNode for LocalNode {
    fn describe(&self) -> Description {
        let runtime = ate::WorkerSandboxRuntime {
            version: Some(self.machine.describe_runtime(&self.machine.runtimes.current().id)),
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
                sandbox_class: self.machine.runtimes.current().id.class().into(),
                default_runtime: Some(runtime),
                restorable_runtimes: Vec::new(),
            },
        }
    }

    fn load(&self) -> Load {
        let (actors, memory_bytes) = self.room.taken();
        Load { actors, memory_bytes, ..self.pool.load() }
    }

    async fn next_event(&self) -> (ActorId, Event) {
        self.unheard.lock().await.recv().await.expect("the node holds a sender")
    }
}

#[async_trait]
impl Node for LocalNode {
    async fn instance(&self, actor: &ActorId) -> Result<Option<Instance>, Status> {
        Ok(self.running(actor).map(|running| running.describe()))
    }

    async fn instances(&self) -> Result<Vec<Instance>, Status> {
        Ok(self.instances.read().values().map(|running| running.describe()).collect())
    }

    async fn chore(&self, actor: &ActorId) -> Result<Option<Chore>, Status> {
        Ok(self.running(actor).and_then(|running| running.chore()))
    }

    async fn glance(&self, actors: Vec<(ActorId, Option<String>)>) -> Result<Vec<Glance>, Status> {
        let glance = |(actor, snapshot): (ActorId, Option<String>)| match self.running(&actor) {
            Some(running) => Glance {
                tier: running.meter.lock().frozen_since.map_or(ate::Tier::Running, |_| ate::Tier::Frozen),
                holds: running.notebook.holds(),
            },
            None => Glance {
                tier: snapshot.map_or(ate::Tier::Unspecified, |uri| self.tier_at_rest(&actor, &uri)),
                holds: Vec::new(),
            },
        };
        Ok(actors.into_iter().map(glance).collect())
    }

    async fn wake(&self, request: WakeRequest) -> Result<Instance, WakeError> {
        self.wake_up(request).await
    }

    async fn introduce(&self, actor: &ActorId, introduction: &Introduction) -> Result<(), Status> {
        let running = self.running(actor).ok_or_else(not_running)?;
        running.agenda.lock().policy = introduction.policy;
        identity::introduce(introduction, &running.sandbox).map_err(failed)
    }

    async fn visit(&self, actor: &ActorKey) -> Result<Option<Box<dyn Visit>>, Status> {
        Ok(self.instances.read().get(actor).and_then(calls::visit))
    }

    async fn usage(&self, atespace: &str, name: &str) -> Result<Vec<hibernal::Usage>, Status> {
        let fits = |wanted: &str, name: &str| wanted.is_empty() || wanted == name;
        let is_wanted =
            |key: &ActorKey| fits(atespace, key.atespace.as_str()) && fits(name, key.name.as_str());
        let picked: Vec<_> =
            self.instances.read().values().filter(|it| is_wanted(&it.actor.key)).cloned().collect();
        Ok(blocking(move || picked.iter().filter_map(|running| running.usage()).collect()).await)
    }

    async fn capture(&self, request: CaptureRequest) -> Result<Captured, Status> {
        let running = self.running(&request.actor).ok_or_else(not_running)?;
        running.fence.check()?;
        self.take_snapshot(&running, request).await.map_err(failed)
    }

    async fn upload(&self, snapshot: &SnapshotRef) -> Result<(), Status> {
        let objects = async { Ok(self.machine.vault.upload(snapshot).await?) };
        let both = async { tokio::try_join!(objects, self.machine.publish_runtime_of(snapshot)).map(drop) };
        let uploaded = both.instrument(tracing::info_span!("upload")).await;
        uploaded.inspect_err(|_| _ = METRICS.upload_failures.inc()).map_err(failed)
    }

    async fn carry_on(&self, actor: &ActorId) -> Result<(), Status> {
        let running = self.running(actor).ok_or_else(not_running)?;
        running.fence.join_term()?;
        let _unfenced = running.unfenced().await?;
        running.release().await.map_err(failed)
    }

    async fn freeze(&self, actor: &ActorId, patiently: bool) -> Result<(), Status> {
        let patience = if patiently { self.drain_timeout } else { Duration::ZERO };
        let running = self.running(actor).ok_or_else(not_running)?;
        let _unfenced = running.unfenced().await?;
        running.freeze(patience).await
    }

    async fn thaw(&self, actor: &ActorId) -> Result<(), Status> {
        let running = self.running(actor).ok_or_else(not_running)?;
        let _unfenced = running.unfenced().await?;
        running.thaw()
    }

    async fn hold(&self, actor: &ActorId, name: &str, duration: Duration) -> Result<(), Status> {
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

    async fn stop(&self, actor: &ActorId, how: Stop) -> Result<(), Status> {
        self.end(actor, how).await;
        Ok(())
    }

    async fn volume_host(&self, socket: &str) -> Result<VolumeHost, Status> {
        let host = async { NodePlugin::connect(socket).await?.host().await };
        host.await.map_err(|error| Status::unavailable(error.to_string()))
    }

    async fn unmount(&self, actor: &ActorId) -> Result<(), Status> {
        self.end(actor, Stop::Discard).await;
        self.volumes.unmount(&actor.uid).await
    }

    async fn verify_golden(&self, template: &Template, cancel: &CancellationToken) -> Result<(), Status> {
        let launch = Launch::plan(&self.machine, template.clone(), &Origin::Template, Mounted::new())
            .await
            .map_err(failed)?;
        self.pool.prove(&launch, cancel).await.map_err(failed)
    }

    async fn warm(&self, template: &Template) -> Result<(), Status> {
        let launch = Launch::plan(&self.machine, template.clone(), &Origin::Template, Mounted::new())
            .await
            .map_err(failed)?;
        self.pool.want_spares(&launch);
        self.pool.want_prepared(&launch);
        launch.expand_memory().await.map_err(failed)
    }

    async fn cool(&self, template_uid: &str) -> Result<(), Status> {
        self.pool.cool(|uid, _| uid == template_uid).await;
        Ok(())
    }

    async fn forget(&self, uris: &[String]) -> Result<(), Status> {
        for uri in uris {
            self.drop_derived(uri).await.map_err(failed)?;
            self.machine.vault.forget(uri).await.map_err(failed)?;
        }
        Ok(())
    }

    async fn remove_stored(&self, uri: &str) -> Result<(), Status> {
        self.drop_derived(uri).await.map_err(failed)?;
        self.machine.vault.remove(uri).await.map_err(failed)
    }

    async fn keep_unsent(&self, uris: &[String], grace: Duration) -> Result<(), Status> {
        let (vault, uris) = (self.machine.vault.clone(), uris.to_vec());
        blocking(move || vault.keep_unsent(&uris, grace)).await.map_err(failed)
    }

    async fn trim_images(&self, in_use: Vec<String>) -> Result<(), Status> {
        let machine = self.machine.clone();
        blocking(move || machine.images.trim(machine.image_cache, &in_use)).await.map(drop).map_err(failed)
    }

    async fn trust(&self, gateway_cas: Vec<String>) -> Result<(), Status> {
        self.machine.trust.replace(gateway_cas, &self.machine.runtimes).map_err(failed)?;
        self.instances.read().values().for_each(|running| running.renew_trust(&self.machine.trust));
        Ok(())
    }

    async fn runtimes(&self) -> Result<Vec<hibernal::Runtime>, Status> {
        let runtimes = self.machine.runtime_names().await.map_err(failed)?;
        let current = self.machine.runtimes.current().id.names();
        Ok(runtimes
            .into_iter()
            .map(|name| hibernal::Runtime { current: current.contains(&name), name, snapshots: 0 })
            .collect())
    }

    async fn retire_runtime(&self, name: &str) -> Result<(), Status> {
        self.retire(name).await
    }

    async fn check(&self, stored: Stored) -> Result<Verdicts, Status> {
        self.machine.check(stored).await
    }

    async fn pull_image(&self, reference: &str, progress: OnProgress<'_>) -> Result<hibernal::Image, Status> {
        images::pull(&self.machine.all_images().await.map_err(failed)?, reference, progress).await
    }

    async fn import_image(
        &self,
        name: Option<String>,
        archive: BoxStream<Bytes>,
    ) -> Result<Vec<hibernal::Image>, Status> {
        images::import(self.machine.all_images().await.map_err(failed)?, name, archive).await
    }

    async fn tell(&self, actor: &ActorId, event: &str) -> Result<(), Status> {
        self.logs.tell(&actor.uid, event);
        Ok(())
    }

    async fn logs(
        &self,
        actor: &ActorId,
        request: hibernal::StreamLogsRequest,
    ) -> Result<BoxStream<hibernal::LogBatch>, Status> {
        Ok(self.logs.stream(&actor.uid, request))
    }
}

impl Directory for LocalNode {
    fn entrance(&self, actor: &ActorKey) -> Option<Entrance> {
        Some(self.instances.read().get(actor)?.entrance.clone())
    }
}
