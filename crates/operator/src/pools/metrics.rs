//! What to autoscale pools on. Any replica answers, from the control plane's records at that moment.

use std::collections::BTreeMap;

use anyhow::Result;
use hibernal_api::ate::{Worker, WorkerState};
use serde_json::json;

use super::Pools;
use crate::machinery::access::{allows, bearer_of};

const GAUGES: [(&str, &str); 3] = [
    ("workers", "Workers that take actors"),
    ("actors", "Actors on the pool's workers"),
    ("busy_workers", "How many workers' worth of capacity its actors hold"),
];

impl Pools {
    /// `None` if Kubernetes does not know the token; else whether its RBAC allows `get` on `/metrics`.
    pub async fn may_scrape(&self, token: &str) -> Result<Option<bool>> {
        let client = &self.operator.client;
        let Some(user) = bearer_of(client, token, None).await? else { return Ok(None) };
        let wanted = json!({"nonResourceAttributes": {"path": "/metrics", "verb": "get"}});
        allows(client, &user, wanted).await.map(Some)
    }

    /// In Prometheus' text format.
    pub async fn metrics(&self) -> Result<String> {
        let workers = self.workers().await?;
        let mut pools = BTreeMap::<_, [f64; 3]>::new();
        for worker in workers.iter().filter(|it| self.namespaces().contains(&*it.worker_namespace)) {
            let sums = pools.entry((&worker.worker_namespace, &worker.worker_pool)).or_default();
            sums.iter_mut().zip(figures(worker)).for_each(|(sum, figure)| *sum += figure);
        }
        let mut text = String::new();
        for (index, (name, help)) in GAUGES.iter().enumerate() {
            text += &format!("# HELP hibernal_pool_{name} {help}\n# TYPE hibernal_pool_{name} gauge\n");
            for ((namespace, pool), sums) in &pools {
                text += &format!(
                    "hibernal_pool_{name}{{pool_namespace={namespace:?},pool={pool:?}}} {}\n",
                    sums[index]
                );
            }
        }
        Ok(text)
    }
}

/// A worker is as full as its scarcest resource.
fn figures(worker: &Worker) -> [f64; 3] {
    let status = worker.status.clone().unwrap_or_default();
    let (used, has) = (status.allocated.unwrap_or_default(), status.capacity.unwrap_or_default());
    let shares = [
        (used.cpu_millicores, has.cpu_millicores),
        (used.memory_bytes, has.memory_bytes),
        (used.actors.into(), has.actors.into()),
    ];
    let fullest = shares.into_iter().map(|(used, has)| used as f64 / has.max(1) as f64).fold(0.0, f64::max);
    [u8::from(status.state() == WorkerState::Active).into(), used.actors.into(), fullest]
}
