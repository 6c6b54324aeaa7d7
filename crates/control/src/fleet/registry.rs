//! What nodes and gateways ask of the control plane.

use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use hibernal_api::ate::{self, ActorState, Worker, WorkerState};
use hibernal_api::cluster::{Registration, Registry, Route, Router, Terms};
use hibernal_api::hibernal::KeyPool;
use hibernal_api::names::ActorKey;
use hibernal_api::node::{ActorId, Event, Load, OwnNode};
use hibernal_store::{ActorRecord, Record};
use prost::Message;
use tonic::{Code, Status};

use super::{BUILT_IN, Nodes, global, state};
use crate::clones::named;
use crate::errors::{OnRecord, Result};
use crate::locks::Taker;
use crate::{Api, Control};

impl Control {
    /// Every start is a new epoch, and ends a drain.
    pub(crate) async fn register_own(&self, node: &dyn OwnNode) -> Result<()> {
        let (node, stored) = (node.describe(), self.find::<Worker>(&global(BUILT_IN)).await?);
        let worker = Worker {
            metadata: Some(named(&global(BUILT_IN))),
            worker_namespace: "ate-system".into(),
            worker_pool: BUILT_IN.into(),
            worker_pod: BUILT_IN.into(),
            worker_pod_uid: stored
                .as_ref()
                .map_or_else(|| uuid::Uuid::new_v4().to_string(), |it| it.worker_pod_uid.clone()),
            node_name: node.name,
            labels: self.config.worker_labels.clone(),
            status: Some(ate::WorkerStatus {
                capacity: Some(node.capacity),
                sandbox_classes: vec![node.sandbox_class],
                ips: vec!["127.0.0.1".into()],
                ..Default::default()
            }),
            ..Default::default()
        };
        self.begin_epoch(stored, worker, WorkerState::Active, 0).await?;
        self.survey().await
    }

    async fn register(self: Arc<Self>, registration: Registration) -> Result<Terms> {
        let (mut worker, name) = (registration.worker.clone(), registration.worker.metadata().name.clone());
        let mut terms = self.terms(0)?;
        let stored = self.find::<Worker>(&global(&name)).await?;
        if stored.as_ref().is_some_and(|it| it.metadata().delete_time.is_some()) {
            return Err(Status::unavailable(format!("worker {name} is still being deleted")));
        }
        let lease = self.store.lease(&name).await.or_internal()?;
        let before = lease.as_ref().and_then(|lease| Registration::decode(&*lease.report).ok());
        let mut wanted = WorkerState::Active;
        // What was done to it through the API outlasts a restart.
        if let Some((stored, before)) = stored.as_ref().zip(before)
            && stored.worker_pod_uid == worker.worker_pod_uid
        {
            if stored.status.as_ref().is_some_and(|status| !status.is_leaving) {
                wanted = state(stored);
            }
            if before.worker.labels == worker.labels {
                worker.labels.clone_from(&stored.labels);
            }
        }
        terms.epoch = self.begin_epoch(stored, worker, wanted, lease.map_or(0, |it| it.epoch)).await?;
        let report = registration.encode_to_vec();
        if !self.store.grant_lease(&name, terms.epoch, terms.duration, &report).await.or_internal()? {
            return Err(Status::aborted(format!("worker {name} has registered again meanwhile")));
        }
        self.note_workers_changed().await?;
        tracing::info!("worker {name} has begun epoch {}", terms.epoch);
        self.operations.spawn(self.clone().welcome(name));
        Ok(terms)
    }

    async fn begin_epoch(
        &self,
        stored: Option<Worker>,
        mut worker: Worker,
        state: WorkerState,
        after: i64,
    ) -> Result<i64> {
        let last = stored.as_ref().and_then(|it| it.status.as_ref()).map_or(0, |it| it.registered_epoch);
        let (epoch, status) = (last.max(after) + 1, worker.status.get_or_insert_default());
        (status.observed_epoch, status.issued_epoch, status.registered_epoch) = (epoch, epoch, epoch);
        (status.allocated, status.is_leaving) = (None, false);
        status.set_state(state);
        match stored {
            Some(stored) => {
                self.update(&stored, |it| *it = Worker { metadata: it.metadata.take(), ..worker }).await?
            }
            None => {
                let metadata = Some(named(&global(&worker.metadata().name)));
                self.create(Worker { metadata, ..worker }).await?
            }
        };
        Ok(epoch)
    }

    fn terms(&self, epoch: i64) -> Result<Terms> {
        let Nodes::Cluster { lease, .. } = self.fleet.nodes else {
            return Err(Status::failed_precondition("`hibernal up` takes no other nodes"));
        };
        let storage = self.config.storage.clone();
        Ok(Terms { epoch, duration: lease, gateway_cas: self.gateway_cas(), storage })
    }

    pub(crate) fn gateway_cas(&self) -> Vec<String> {
        self.signers.list(KeyPool::EgressCa).into_iter().map(|key| key.certificate).collect()
    }

    async fn route_to(&self, actor: &ActorRecord) -> Result<Option<Route>> {
        let Some(worker) = actor.worker().filter(|_| actor.state() == ActorState::Running) else {
            return Ok(None);
        };
        let member = self.member(worker).await?.filter(|member| !member.has_fenced(actor));
        Ok(member.map(|member| Route { worker: worker.clone(), relay: member.registration.relay.clone() }))
    }
}

#[async_trait]
impl Registry for Api {
    async fn register(&self, registration: Registration, load: Load) -> Result<Terms> {
        let name = registration.worker.metadata().name.clone();
        let terms = self.0.detached(|control| control.register(registration)).await?;
        self.renew(&name, terms.epoch, load).await
    }

    async fn renew(&self, worker: &str, epoch: i64, load: Load) -> Result<Terms> {
        let (control, terms) = (&self.0, self.0.terms(epoch)?);
        let renewed = control.store.renew_lease(worker, epoch, terms.duration, &load.encode_to_vec()).await;
        if !renewed.or_internal()? {
            return Err(Status::failed_precondition(format!("epoch {epoch} of worker {worker} is over")));
        }
        control.tend_when_due(worker);
        if control.fleet.seen(worker).is_some_and(|member| member.state() == WorkerState::Draining) {
            control.start_drain(worker, false);
        }
        Ok(terms)
    }

    async fn hear(&self, worker: &str, actor: ActorId, event: Event) -> Result<()> {
        self.check_hosts(worker, &actor).await?;
        let worker = worker.to_owned();
        self.0.detached(|control| control.hear(worker, actor, event).map(Ok)).await
    }

    async fn leave(&self, worker: &str) -> Result<bool> {
        let worker = worker.to_owned();
        self.0.detached(async move |control| control.let_leave(&worker).await).await
    }

    async fn check_hosts(&self, worker: &str, actor: &ActorId) -> Result<()> {
        let record = self.0.store.actor(&actor.uid).await.or_internal()?;
        let is_there = |it: ActorRecord| {
            it.reference() == actor.key.to_ref() && it.worker().is_some_and(|it| it == worker)
        };
        if record.is_some_and(is_there) {
            return Ok(());
        }
        Err(Status::permission_denied(format!("actor {} is not on worker {worker}", actor.key)))
    }
}

#[async_trait]
impl Router for Api {
    async fn route(&self, actor: &ActorKey) -> Result<Route> {
        let name = actor.to_ref();
        let route = async move |control: Arc<Control>| {
            let (actor, failure) = match control.lock_awake(&name, Taker::Waiter).await {
                Ok((_, actor, _)) => (actor, Status::unavailable("its worker has just gone")),
                Err(failure) if failure.code() == Code::Unavailable => {
                    (control.addressed(&name).await?, failure)
                }
                Err(failure) => return Err(failure),
            };
            control.route_to(&actor).await?.ok_or(failure)
        };
        self.0.detached(route).await
    }
}
