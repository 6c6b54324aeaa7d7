//! Workers and placement. Only the built-in worker has a node behind it, so only it is given actors.

use hibernal_api::ate::{self, DeleteOptions, ObjectRef, ResourceMetadata, Worker, WorkerState};
use hibernal_api::node::NeverFits;
use hibernal_store::{ActorRecord, Record, TemplateRecord};
use tonic::Status;

use crate::Control;
use crate::errors::{OnRecord, Result, check_guards, immutable};

const BUILT_IN: &str = "local";

impl Control {
    /// Every start is a new epoch, and ends a drain.
    pub(crate) async fn register_worker(&self) -> Result<()> {
        let node = self.node.describe();
        let register = |worker: &mut Worker| {
            worker.node_name = node.name;
            worker.labels = self.config.worker_labels.clone();
            let status = worker.status.get_or_insert_default();
            let epoch = status.registered_epoch + 1;
            *status = ate::WorkerStatus {
                state: WorkerState::Active.into(),
                capacity: Some(node.capacity),
                allocated: None,
                sandbox_classes: vec![node.sandbox_class],
                ips: vec!["127.0.0.1".into()],
                observed_epoch: epoch,
                issued_epoch: epoch,
                registered_epoch: epoch,
            };
        };
        if let Some(worker) = self.find(&built_in()).await? {
            return self.update(&worker, register).await.map(drop);
        }
        let mut worker = Worker {
            metadata: Some(ResourceMetadata { name: BUILT_IN.into(), ..Default::default() }),
            worker_namespace: "ate-system".into(),
            worker_pool: BUILT_IN.into(),
            worker_pod: BUILT_IN.into(),
            worker_pod_uid: uuid::Uuid::new_v4().to_string(),
            ..Default::default()
        };
        register(&mut worker);
        self.create(worker).await.map(drop)
    }

    pub(crate) async fn place(&self, actor: &ActorRecord, template: &TemplateRecord) -> Result<Worker> {
        let worker = self.own_worker().await?;
        let selectors = actor.actor.worker_selector.iter().chain(&template.template.worker_selector);
        let mut wanted = selectors.flat_map(|selector| &selector.match_labels);
        let unmatched =
            wanted.find(|(key, value)| !worker.labels.is_empty() && worker.labels.get(*key) != Some(value));
        match (state(&worker), unmatched) {
            (WorkerState::Active, None) => Ok(worker),
            (WorkerState::Active, Some((key, value))) => Err(NeverFits::mark(
                Status::resource_exhausted(format!("no worker has the label {key}={value}")),
                true,
            )),
            (state, _) => {
                Err(Status::resource_exhausted(format!("the only worker is {}", state.as_str_name())))
            }
        }
    }

    pub(crate) async fn own_worker(&self) -> Result<Worker> {
        self.referenced(&built_in()).await
    }

    pub(crate) async fn create_worker(&self, mut worker: Worker) -> Result<Worker> {
        worker.status.get_or_insert_default().set_state(WorkerState::Unavailable);
        self.show_worker(self.create(worker).await?).await
    }

    pub(crate) async fn update_worker(&self, given: Worker) -> Result<Worker> {
        let worker: Worker = self.addressed(&given.reference()).await?;
        check_guards(&worker, &given.metadata().uid, given.metadata().version)?;
        immutable("worker.worker_namespace", &worker.worker_namespace, &given.worker_namespace)?;
        immutable("worker.worker_pool", &worker.worker_pool, &given.worker_pool)?;
        immutable("worker.worker_pod", &worker.worker_pod, &given.worker_pod)?;
        immutable("worker.worker_pod_uid", &worker.worker_pod_uid, &given.worker_pod_uid)?;
        immutable("worker.node_name", &worker.node_name, &given.node_name)?;
        immutable("worker.worker_spiffe_id", &worker.worker_spiffe_id, &given.worker_spiffe_id)?;
        self.show_worker(self.update(&worker, |worker| worker.labels = given.labels).await?).await
    }

    pub(crate) async fn delete_worker(&self, name: ObjectRef, guards: DeleteOptions) -> Result<Worker> {
        let worker: Worker = self.addressed(&name).await?;
        check_guards(&worker, &guards.uid, guards.version)?;
        if name.name == BUILT_IN {
            return Err(Status::failed_precondition(
                "the built-in worker cannot be deleted; drain it instead",
            ));
        }
        self.delete(&worker).await?;
        self.show_worker(worker).await
    }

    pub(crate) async fn mark_worker(&self, name: ObjectRef, wanted: WorkerState) -> Result<Worker> {
        let mut worker: Worker = self.addressed(&name).await?;
        if state(&worker) != wanted {
            if state(&worker) == WorkerState::Draining {
                return Err(Status::failed_precondition(format!("worker {} is draining", name.name)));
            }
            worker = self.update(&worker, |it| it.status.get_or_insert_default().set_state(wanted)).await?;
        }
        self.show_worker(worker).await
    }

    /// What is allocated is added up here, so that a wake need not write to its worker.
    pub(crate) async fn show_worker(&self, mut worker: Worker) -> Result<Worker> {
        let mut allocated = ate::WorkerResources::default();
        for actor in self.store.actors_on(&worker.metadata().name).await.or_internal()? {
            let resources = actor.resources.unwrap_or_default();
            allocated.actors += 1;
            allocated.cpu_millicores += resources.cpu_millicores;
            allocated.memory_bytes = allocated.memory_bytes.saturating_add(resources.memory_bytes);
        }
        worker.status.get_or_insert_default().allocated = Some(allocated);
        Ok(worker)
    }
}

/// Its epoch and runtime are added when the actor runs.
pub fn assignment(worker: &Worker) -> ate::WorkerAssignment {
    ate::WorkerAssignment {
        worker_namespace: worker.worker_namespace.clone(),
        worker_pool: worker.worker_pool.clone(),
        worker_pod: worker.worker_pod.clone(),
        worker_pod_uid: worker.worker_pod_uid.clone(),
        worker_pod_ips: worker.status.iter().flat_map(|status| status.ips.clone()).collect(),
        worker: Some(worker.reference()),
        node_name: worker.node_name.clone(),
        worker_spiffe_id: worker.worker_spiffe_id.clone(),
        ..Default::default()
    }
}

pub fn show_assignment(actor: ActorRecord) -> ate::ActorAssignment {
    let metadata = actor.metadata();
    ate::ActorAssignment {
        metadata: Some(ResourceMetadata {
            atespace: String::new(),
            name: metadata.uid.clone(),
            ..metadata.clone()
        }),
        actor: Some(actor.reference()),
        actor_uid: metadata.uid.clone(),
        resources: actor.resources,
    }
}

fn built_in() -> ObjectRef {
    ObjectRef { atespace: String::new(), name: BUILT_IN.into() }
}

fn state(worker: &Worker) -> WorkerState {
    worker.status.as_ref().map_or(WorkerState::Unspecified, ate::WorkerStatus::state)
}
