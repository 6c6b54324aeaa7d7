//! Agent Substrate's resources: a WorkerPool becomes a Deployment of nodes, and each of its Pods a worker.

mod configs;
mod deployment;
mod fate;
mod metrics;
mod reconcile;
mod resources;
mod supplies;
mod workers;

use std::convert::Infallible;

use hibernal_api::ate::control_client::ControlClient;
use serde::Deserialize;
use serde_json::Value;
use tonic::transport::Channel;

use self::resources::{POOL_LABEL, SANDBOX_CONFIG, WORKER_POOL};
use crate::Operator;
use crate::machinery::mirror::Mirror;
use crate::machinery::objects::{DEPLOYMENT, Kind, POD};
use crate::machinery::pace::Pace;

pub struct Settings {
    /// The service accounts that workers may run as, by namespace and name. No other pool is served.
    pub accounts: Vec<(String, String)>,
    /// HOST:PORT, where workers find the control replicas.
    pub control: String,
    /// The installation's, as PEM.
    pub ca: String,
    /// A Secret of environment variables for the bucket, which is copied to the workers' namespaces.
    pub storage_secret: Option<String>,
    pub extras: Extras,
}

/// What every worker Pod gets beside the operator's own.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Extras {
    args: Vec<String>,
    env: Vec<Value>,
    volumes: Vec<Value>,
    volume_mounts: Vec<Value>,
    image_pull_secrets: Vec<Value>,
}

pub struct Pools {
    operator: Operator,
    settings: Settings,
    api: ControlClient<Channel>,
}

impl Pools {
    /// `control` must show the certificate of `ate-controller`.
    pub fn new(operator: Operator, settings: Settings, control: Channel) -> Self {
        Self { operator, settings, api: ControlClient::new(control).max_decoding_message_size(64 << 20) }
    }

    pub(crate) async fn control(&self) -> Infallible {
        let client = &self.operator.client;
        let (for_pools, for_workers) = (Pace::default(), Pace::default());
        let (on_pools, on_workers) = (for_pools.changed.clone(), for_workers.changed.clone());
        let pools = Mirror::start(WORKER_POOL.all(client), "", vec![on_pools.clone(), on_workers.clone()]);
        let configs = Mirror::start(SANDBOX_CONFIG.all(client), "", vec![on_pools.clone()]);
        // It has rights over these only in the namespaces that it serves.
        let in_each = |kind: Kind, reader| -> Vec<_> {
            let start = |namespace| {
                (namespace, Mirror::start(kind.within(client, namespace), POOL_LABEL, Vec::clone(&reader)))
            };
            self.namespaces().into_iter().map(start).collect()
        };
        let (deployments, pods) = (in_each(DEPLOYMENT, vec![on_pools]), in_each(POD, vec![on_workers]));
        tokio::select! {
            never = self.keep_supplies() => never,
            never = self.keep_pools(for_pools, &pools, &configs, &deployments) => never,
            never = self.keep_workers(for_workers, &pools, &pods) => never,
        }
    }

    fn namespaces(&self) -> std::collections::BTreeSet<&str> {
        self.settings.accounts.iter().map(|(namespace, _)| namespace.as_str()).collect()
    }
}
