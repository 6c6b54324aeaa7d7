//! Workers as the API shows and changes them. One that no node has registered is given no actor.

use std::sync::Arc;
use std::time::SystemTime;

use hibernal_api::ate::{self, DeleteOptions, ObjectRef, ResourceMetadata, Worker, WorkerState};
use hibernal_store::{ActorRecord, Record};
use tonic::Status;

use super::{BUILT_IN, Standing, state};
use crate::Control;
use crate::errors::{OnRecord, Result, check_guards, immutable};

impl Control {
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
        let updated = self.update(&worker, |worker| worker.labels = given.labels).await?;
        self.note_workers_changed().await?;
        self.show_worker(updated).await
    }

    /// This is how a node is confirmed dead.
    pub(crate) async fn delete_worker(
        self: &Arc<Self>,
        name: ObjectRef,
        guards: DeleteOptions,
    ) -> Result<Worker> {
        let worker: Worker = self.addressed(&name).await?;
        check_guards(&worker, &guards.uid, guards.version)?;
        if name.name == BUILT_IN && self.fleet.own().is_some() {
            return Err(Status::failed_precondition(
                "the built-in worker cannot be deleted; drain it instead",
            ));
        }
        if !self.revoke(&name.name).await? {
            return Err(Status::failed_precondition(format!(
                "worker {} still has its lease; stop its node, which drains it, or wait for the lease to lapse",
                name.name
            )));
        }
        self.show_worker(self.remove_worker(&worker).await?).await
    }

    pub(super) async fn remove_worker(self: &Arc<Self>, worker: &Worker) -> Result<Worker> {
        let mark = |it: &mut Worker| it.metadata_mut().delete_time = Some(SystemTime::now().into());
        if self.store.lease(&worker.metadata().name).await.or_internal()?.is_none() {
            return self.finish_deleting(worker).await.map(|()| worker.clone());
        }
        let deleting = self.update(worker, mark).await?;
        self.finish_deleting(&deleting).await.map(|()| deleting)
    }

    pub(super) async fn finish_deleting(self: &Arc<Self>, worker: &Worker) -> Result<()> {
        let name = &worker.metadata().name;
        self.store.drop_lease(&worker.metadata().uid).await.or_internal()?;
        self.note_workers_changed().await?;
        self.settle_all_on(name).await;
        if !self.store.actors_on(name).await.or_internal()?.is_empty() {
            // They are busy. The record stays, so that upkeep comes back to them.
            return Ok(());
        }
        self.delete(worker).await
    }

    pub(crate) async fn mark_worker(
        self: &Arc<Self>,
        name: ObjectRef,
        wanted: WorkerState,
    ) -> Result<Worker> {
        let worker = self.set_state(&name, wanted).await?;
        if wanted == WorkerState::Draining && self.fleet.own().is_none() {
            self.start_drain(&name.name, false);
        }
        self.show_worker(worker).await
    }

    async fn set_state(&self, name: &ObjectRef, wanted: WorkerState) -> Result<Worker> {
        let worker: Worker = self.addressed(name).await?;
        match state(&worker) {
            state if state == wanted => Ok(worker),
            WorkerState::Draining => {
                Err(Status::failed_precondition(format!("worker {} is draining", name.name)))
            }
            _ => {
                let marked =
                    self.update(&worker, |it| it.status.get_or_insert_default().set_state(wanted)).await?;
                self.note_workers_changed().await.map(|()| marked)
            }
        }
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
        let is_unheard =
            self.fleet.seen(&worker.metadata().name).is_some_and(|it| it.standing != Standing::Live);
        let status = worker.status.get_or_insert_default();
        status.allocated = Some(allocated);
        if is_unheard && status.state() == WorkerState::Active {
            status.set_state(WorkerState::Unavailable);
        }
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
