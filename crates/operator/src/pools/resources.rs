//! WorkerPool and SandboxConfig. The API server has checked each against the chart's schemas.

use std::collections::BTreeMap;

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::Value;

use crate::machinery::objects::Kind;

pub const WORKER_POOL: Kind = Kind::new("ate.dev", "WorkerPool", "workerpools");
pub const SANDBOX_CONFIG: Kind = Kind::new("ate.dev", "SandboxConfig", "sandboxconfigs");
/// A pool's name, on its Deployment, Pods and workers.
pub const POOL_LABEL: &str = "ate.dev/worker-pool";
/// Holds a worker Pod until its worker is known to be gone.
pub const POD_FINALIZER: &str = "ate.dev/worker";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolSpec {
    pub replicas: u32,
    pub worker_image: String,
    pub sandbox_classes: [SandboxClass; 1],
    #[serde(default)]
    pub template: Template,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxClass {
    pub name: String,
    pub config_ref: Option<Reference>,
}

#[derive(Deserialize)]
pub struct Reference {
    pub name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Template {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub node_selector: Value,
    pub tolerations: Value,
    pub priority_class_name: Value,
    pub node_affinity: Value,
    pub resources: Value,
    service_account_name: Option<String>,
}

impl Template {
    pub fn account(&self) -> &str {
        self.service_account_name.as_deref().unwrap_or("ateworker")
    }
}

/// What selectors match a pool's workers by.
pub fn worker_labels(pool: &DynamicObject) -> BTreeMap<String, String> {
    pool.labels().clone().into_iter().chain([(POOL_LABEL.into(), pool.name_any())]).collect()
}
