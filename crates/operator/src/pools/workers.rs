//! Keeping each worker in step with its Pod: labelled as its pool is, drained when the Pod is to go, and
//! deleted when it has gone.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use hibernal_api::ate::{self, Worker, WorkerState};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;
use tonic::{Code, Status};

use super::resources::{POD_FINALIZER, POOL_LABEL, worker_labels};
use super::{Pools, fate};
use crate::machinery::mirror::Mirror;
use crate::machinery::objects::{NODE, POD, is_deleting};
use crate::machinery::pace::{PERIOD, Pace};

/// A Deployment that shrinks gives up the Pods where this is lowest.
const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
/// Nodes are not watched, and one that is declared off should not be waited for.
const WHILE_PODS_LEAVE: Duration = Duration::from_secs(2);

impl Pools {
    pub(super) async fn keep_workers(
        &self,
        mut pace: Pace,
        pools: &Mirror,
        pods: &[(&str, Mirror)],
    ) -> Infallible {
        let mut next_pricing = Instant::now();
        loop {
            // Each new cost starts another pass, and on a busy pool that one would find more.
            let is_pricing = next_pricing <= Instant::now();
            if is_pricing {
                next_pricing = Instant::now() + PERIOD;
            }
            let pods: Vec<_> = pods.iter().filter_map(|(_, pods)| pods.all()).flatten().collect();
            let faults = self.tend(&pods, &pools.all().unwrap_or_default(), is_pricing).await;
            let period = if pods.iter().any(|pod| is_deleting(pod)) {
                WHILE_PODS_LEAVE
            } else {
                next_pricing.saturating_duration_since(Instant::now())
            };
            pace.rest(faults, period).await;
        }
    }

    pub(super) async fn workers(&self) -> Result<Vec<Worker>> {
        let (mut workers, mut options) = (Vec::new(), ate::ListOptions::default());
        loop {
            let request = ate::ListWorkersRequest { options: Some(options.clone()) };
            let page = self.api.clone().list_workers(request).await;
            let page = page.map_err(|status| failure("list workers", &status))?.into_inner();
            workers.extend(page.workers);
            options.page_token = page.next_page_token;
            if options.page_token.is_empty() {
                return Ok(workers);
            }
        }
    }

    async fn tend(
        &self,
        pods: &[Arc<DynamicObject>],
        pools: &[Arc<DynamicObject>],
        is_pricing: bool,
    ) -> Vec<anyhow::Error> {
        if pods.is_empty() {
            return Vec::new();
        }
        // After the Pods were read, so that one which had ended cannot have registered since.
        let workers = match self.workers().await {
            Ok(workers) => workers,
            Err(error) => return vec![error],
        };
        let by_pod: HashMap<_, _> = workers.iter().map(|it| (&it.worker_pod_uid, it)).collect();
        let mut faults = Vec::new();
        for pod in pods {
            let worker = pod.metadata.uid.as_ref().and_then(|uid| by_pod.get(uid)).copied();
            let pool = pools.iter().find(|it| {
                it.namespace() == pod.namespace() && it.metadata.name.as_ref() == pod.labels().get(POOL_LABEL)
            });
            let tended = match (worker, pool) {
                _ if is_deleting(pod) || fate::has_ended(&pod.data) => self.see_off(pod, worker).await,
                (Some(worker), Some(pool)) => self.refresh(pod, worker, pool, is_pricing).await,
                _ => Ok(()),
            };
            let whose = || format!("Pod {}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
            faults.extend(tended.with_context(whose).err());
        }
        faults
    }

    async fn refresh(
        &self,
        pod: &DynamicObject,
        worker: &Worker,
        pool: &DynamicObject,
        is_pricing: bool,
    ) -> Result<()> {
        let labels = worker_labels(pool).into_iter().collect();
        if worker.labels != labels {
            let request = ate::UpdateWorkerRequest { worker: Some(Worker { labels, ..worker.clone() }) };
            unless_gone("label its worker", self.api.clone().update_worker(request).await.map(drop))?;
        }
        let actors =
            worker.status.as_ref().and_then(|it| it.allocated).unwrap_or_default().actors.to_string();
        if is_pricing && pod.annotations().get(DELETION_COST).map_or("0", String::as_str) != actors {
            let pods = POD.within(&self.operator.client, &pod.namespace().unwrap_or_default());
            pods.change(pod, json!({"metadata": {"annotations": {DELETION_COST: actors}}})).await?;
        }
        Ok(())
    }

    async fn see_off(&self, pod: &DynamicObject, worker: Option<&Worker>) -> Result<()> {
        let client = &self.operator.client;
        let is_dead = match pod.data["spec"]["nodeName"].as_str() {
            Some(node) if !fate::has_ended(&pod.data) => {
                fate::is_off(NODE.all(client).get(node).await?.as_ref().map(|it| &it.data))
            }
            _ => true,
        };
        if let Some(worker) = worker {
            let metadata = worker.metadata.clone().unwrap_or_default();
            let name = Some(ate::ObjectRef { name: metadata.name.clone(), ..Default::default() });
            if is_dead {
                // Refused while it still renews its lease, whatever Kubernetes was told.
                let options = Some(ate::DeleteOptions { uid: metadata.uid, version: 0 });
                let request = ate::DeleteWorkerRequest { worker: name, options };
                unless_gone("delete its worker", self.api.clone().delete_worker(request).await.map(drop))?;
                tracing::info!("deleted worker {}, whose Pod has ended", metadata.name);
            } else if worker.status.as_ref().is_some_and(|it| it.state() != WorkerState::Draining) {
                // The node does this itself on SIGTERM, which a kubelet that is cut off never sends.
                let request = ate::DrainWorkerRequest { worker: name };
                unless_gone("drain its worker", self.api.clone().drain_worker(request).await.map(drop))?;
            }
        }
        if is_dead {
            let pods = POD.within(client, &pod.namespace().unwrap_or_default());
            pods.set_finalizer(pod, POD_FINALIZER, false).await?;
        }
        Ok(())
    }
}

fn unless_gone(task: &str, reply: Result<(), Status>) -> Result<()> {
    reply.or_else(|status| if status.code() == Code::NotFound { Ok(()) } else { Err(failure(task, &status)) })
}

fn failure(task: &str, status: &Status) -> anyhow::Error {
    anyhow!("cannot {task}: {}", status.message())
}
