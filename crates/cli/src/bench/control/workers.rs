//! Simulated workers: they live in the control plane's process, run nothing, store nothing and answer at once.
//! What they answer has the size and shape of a real node's answers.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use hibernal_api::cluster::{NodeDialer, Registration, Registry};
use hibernal_api::names::ActorKey;
use hibernal_api::node::{
    ActorId, CaptureRequest, Captured, Chore, Glance, Instance, Introduction, Load, Node, OnProgress,
    SnapshotRef, Stop, Stored, Template, Verdicts, Visit, WakeError, WakeRequest,
};
use hibernal_api::volumes::VolumeHost;
use hibernal_api::{ate, hibernal};
use hibernal_control::Api;
use parking_lot::Mutex;
use prost::bytes::Bytes;
use tokio_util::sync::CancellationToken;
use tonic::codegen::BoxStream;
use tonic::{Result, Status};

use crate::server::{ReplicaOptions, run_replica_with};

pub const WORKERS: usize = 8;
/// What each snapshot adds. It also needs those of its golden snapshot.
pub const OBJECTS: [&str; 3] = ["manifest", "pack-0", "pack-1"];
pub const OBJECT_BYTES: u64 = 256 << 10;
const SANDBOX_CLASS: &str = "gvisor";
const RUNTIME_HASH: &str = "0123456789abcdef";

/// `hibernal control` in all but its workers.
pub fn run_replica(options: ReplicaOptions) -> anyhow::Result<()> {
    let workers = (0..WORKERS).map(|number| (format!("simulated-{number}"), Arc::default()));
    let fleet = Arc::new(Fleet(workers.collect()));
    run_replica_with(options, Some(fleet.clone()), |api| {
        for (name, worker) in fleet.0.clone() {
            let api = api.clone();
            tokio::spawn(async move {
                if let Err(error) = worker.take_part(&name, api).await {
                    tracing::error!("worker {name} has lost its lease: {}", error.message());
                }
            });
        }
    })
}

struct Fleet(HashMap<String, Arc<Worker>>);

impl NodeDialer for Fleet {
    fn node(&self, registration: &Registration, _fence: i64) -> Arc<dyn Node> {
        self.0.get(registration.name()).cloned().unwrap_or_default()
    }
}

/// Its instances, by uid.
#[derive(Default)]
struct Worker(Mutex<HashMap<String, Instance>>);

impl Worker {
    async fn take_part(&self, name: &str, registry: Api) -> Result<()> {
        let load = || Load { actors: self.0.lock().len() as i32, ..Default::default() };
        let terms = registry.register(registration(name), load()).await?;
        loop {
            tokio::time::sleep(terms.duration / 4).await;
            registry.renew(name, terms.epoch, load()).await?;
        }
    }
}

fn registration(name: &str) -> Registration {
    let default_runtime = Some(ate::WorkerSandboxRuntime { version: Some(runtime()), actor_overhead: None });
    let class = ate::WorkerSandboxClass {
        sandbox_class: SANDBOX_CLASS.into(),
        default_runtime,
        ..Default::default()
    };
    let status = ate::WorkerStatus {
        capacity: Some(ate::WorkerResources {
            cpu_millicores: 64_000,
            memory_bytes: 256 << 30,
            actors: 1000,
        }),
        sandbox_classes: vec![class],
        ips: vec!["127.0.0.1".into()],
        ..Default::default()
    };
    let worker = ate::Worker {
        metadata: Some(ate::ResourceMetadata { name: name.into(), ..Default::default() }),
        worker_namespace: "ate-system".into(),
        worker_pool: "simulated".into(),
        worker_pod: name.into(),
        worker_pod_uid: "00000000-0000-4000-8000-000000000000".into(),
        node_name: name.into(),
        status: Some(status),
        ..Default::default()
    };
    Registration { worker, ..Default::default() }
}

fn runtime() -> ate::VersionedSandboxCompat {
    let hashes = ["cpu_hash", "guest_hash", "sandbox_bundle_hash"].map(|key| (key, RUNTIME_HASH));
    let attributes = [("architecture", "amd64")].into_iter().chain(hashes);
    let attributes =
        attributes.map(|(key, value)| ate::AttributeEntry { key: key.into(), value: value.into() });
    ate::VersionedSandboxCompat { schema_version: "1".into(), attributes: attributes.collect() }
}

fn objects(snapshot: &SnapshotRef) -> [String; 3] {
    OBJECTS.map(|name| format!("{}/{name}", snapshot.uri))
}

fn not_simulated<T>() -> Result<T> {
    Err(Status::unimplemented("a simulated worker only wakes and suspends"))
}

#[async_trait]
impl Node for Worker {
    async fn instance(&self, actor: &ActorId) -> Result<Option<Instance>> {
        Ok(self.0.lock().get(&actor.uid).cloned())
    }

    async fn instances(&self) -> Result<Vec<Instance>> {
        Ok(self.0.lock().values().cloned().collect())
    }

    async fn glance(&self, actors: Vec<(ActorId, Option<String>)>) -> Result<Vec<Glance>> {
        Ok(vec![Glance::default(); actors.len()])
    }

    async fn wake(&self, request: WakeRequest) -> Result<Instance, WakeError> {
        let wake = ate::Wake {
            tier: ate::WakeTier::Prepared.into(),
            fidelity: ate::SnapshotFidelity::Memory.into(),
            time: Some(SystemTime::now().into()),
            duration: Some(Default::default()),
            ..Default::default()
        };
        let instance = Instance {
            actor: request.actor,
            wake,
            runtime: ate::ActorSandboxRuntime {
                sandbox_class: SANDBOX_CLASS.into(),
                version: Some(runtime()),
            },
            resources: ate::Resources { cpu_millicores: 2000, memory_bytes: 2 << 30, ..Default::default() },
            crash: None,
            holds: Vec::new(),
            exit_code: None,
            had_completed: false,
            is_waiting: false,
            generation: None,
        };
        self.0.lock().insert(instance.actor.uid.clone(), instance.clone());
        Ok(instance)
    }

    async fn capture(&self, request: CaptureRequest) -> Result<Captured> {
        let own = objects(&request.snapshot);
        Ok(Captured {
            objects: request.golden.iter().flat_map(objects).chain(own.clone()).collect(),
            runtimes: ["runsc", "guest"].map(|kind| format!("{kind}-{RUNTIME_HASH}")).into(),
            new_objects: own.map(|uri| (uri, OBJECT_BYTES)).into(),
            exit_code: None,
        })
    }

    async fn stop(&self, actor: &ActorId, _: Stop) -> Result<()> {
        self.0.lock().remove(&actor.uid);
        Ok(())
    }

    async fn pull_image(&self, reference: &str, _: OnProgress<'_>) -> Result<hibernal::Image> {
        Ok(hibernal::Image { reference: reference.into(), ..Default::default() })
    }

    async fn introduce(&self, _: &ActorId, _: &Introduction) -> Result<()> {
        Ok(())
    }

    async fn upload(&self, _: &SnapshotRef) -> Result<()> {
        Ok(())
    }

    async fn carry_on(&self, _: &ActorId) -> Result<()> {
        Ok(())
    }

    async fn thaw(&self, _: &ActorId) -> Result<()> {
        Ok(())
    }

    async fn verify_golden(&self, _: &Template, _: &CancellationToken) -> Result<()> {
        Ok(())
    }

    async fn warm(&self, _: &Template) -> Result<()> {
        Ok(())
    }

    async fn cool(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn forget(&self, _: &[String]) -> Result<()> {
        Ok(())
    }

    async fn remove_stored(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn keep_unsent(&self, _: &[String], _: Duration) -> Result<()> {
        Ok(())
    }

    async fn trim_images(&self, _: Vec<String>) -> Result<()> {
        Ok(())
    }

    async fn trust(&self, _: Vec<String>) -> Result<()> {
        Ok(())
    }

    async fn tell(&self, _: &ActorId, _: &str) -> Result<()> {
        Ok(())
    }

    async fn chore(&self, _: &ActorId) -> Result<Option<Chore>> {
        not_simulated()
    }

    async fn visit(&self, _: &ActorKey) -> Result<Option<Box<dyn Visit>>> {
        not_simulated()
    }

    async fn usage(&self, _: &str, _: &str) -> Result<Vec<hibernal::Usage>> {
        not_simulated()
    }

    async fn freeze(&self, _: &ActorId, _: bool) -> Result<()> {
        not_simulated()
    }

    async fn hold(&self, _: &ActorId, _: &str, _: Duration) -> Result<()> {
        not_simulated()
    }

    async fn evict(&self, _: &ActorId, _: &SnapshotRef, _: Option<&SnapshotRef>, _: ate::Tier) -> Result<()> {
        not_simulated()
    }

    async fn volume_host(&self, _: &str) -> Result<VolumeHost> {
        not_simulated()
    }

    async fn unmount(&self, _: &ActorId) -> Result<()> {
        not_simulated()
    }

    async fn runtimes(&self) -> Result<Vec<hibernal::Runtime>> {
        not_simulated()
    }

    async fn retire_runtime(&self, _: &str) -> Result<()> {
        not_simulated()
    }

    async fn check(&self, _: Stored) -> Result<Verdicts> {
        not_simulated()
    }

    async fn import_image(&self, _: Option<String>, _: BoxStream<Bytes>) -> Result<Vec<hibernal::Image>> {
        not_simulated()
    }

    async fn logs(
        &self,
        _: &ActorId,
        _: hibernal::StreamLogsRequest,
    ) -> Result<BoxStream<hibernal::LogBatch>> {
        not_simulated()
    }
}
