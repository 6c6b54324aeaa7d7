//! The kinds, the labels and annotations that clients know, and the fields that several controllers read.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::Value;

use crate::machinery::objects::Kind;

pub const GROUP: &str = "agents.x-k8s.io";
pub const EXTENSIONS: &str = "extensions.agents.x-k8s.io";

pub const SANDBOX: Kind = Kind::new(GROUP, "Sandbox", "sandboxes").at("v1beta1");
pub const TEMPLATE: Kind = Kind::new(EXTENSIONS, "SandboxTemplate", "sandboxtemplates").at("v1beta1");
pub const WARM_POOL: Kind = Kind::new(EXTENSIONS, "SandboxWarmPool", "sandboxwarmpools").at("v1beta1");
pub const CLAIM: Kind = Kind::new(EXTENSIONS, "SandboxClaim", "sandboxclaims").at("v1beta1");
pub const NETWORK_POLICY: Kind = Kind::new("networking.k8s.io", "NetworkPolicy", "networkpolicies");
pub const SERVICE: Kind = Kind::new("", "Service", "services");
pub const VOLUME_CLAIM: Kind = Kind::new("", "PersistentVolumeClaim", "persistentvolumeclaims");

/// A ConfigMap in the operator's namespace.
pub const SETTINGS: &str = "agent-sandbox-config";

pub const ADOPTABLE: &str = "agents.x-k8s.io/adoptable";
pub const BLUEPRINT_HASH: &str = "agents.x-k8s.io/sandbox-template-hash";
pub const CLAIM_UID: &str = "agents.x-k8s.io/claim-uid";
pub const CREATED_BY: &str = "agents.x-k8s.io/created-by";
pub const LAUNCH_TYPE: &str = "agents.x-k8s.io/launch-type";
pub const NAME_HASH: &str = "agents.x-k8s.io/sandbox-name-hash";
pub const POD_TEMPLATE_HASH: &str = "agents.x-k8s.io/sandbox-pod-template-hash";
pub const POOL_HASH: &str = "agents.x-k8s.io/warm-pool-sandbox";
pub const TEMPLATE_REF_HASH: &str = "agents.x-k8s.io/sandbox-template-ref-hash";

pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
pub const SANDBOX_NAME: &str = "agents.x-k8s.io/sandbox-name";
pub const TEMPLATE_REF: &str = "agents.x-k8s.io/sandbox-template-ref";

pub type Texts = BTreeMap<String, String>;

/// 32-bit FNV-1a, which clients compute too.
pub fn hash(text: &str) -> String {
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    format!("{:08x}", text.bytes().fold(0x811c_9dc5, step))
}

pub fn name_hash(object: &DynamicObject) -> String {
    hash(&object.name_any())
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn texts(map: &Value) -> Texts {
    Texts::deserialize(map).unwrap_or_default()
}

pub fn time(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse().ok()
}

/// Zero once it has come.
pub fn time_until(moment: Timestamp) -> Duration {
    moment.duration_since(Timestamp::now()).try_into().unwrap_or_default()
}

pub fn age(object: &DynamicObject) -> Duration {
    let created = object.metadata.creation_timestamp.as_ref();
    created.and_then(|it| Timestamp::now().duration_since(it.0).try_into().ok()).unwrap_or_default()
}

pub fn controller(object: &DynamicObject) -> Option<&OwnerReference> {
    object.owner_references().iter().find(|it| it.controller == Some(true))
}

pub fn controller_uid(object: &DynamicObject) -> Option<&str> {
    controller(object).map(|it| it.uid.as_str())
}

/// The name of the object's controller, if that is of this kind.
pub fn controller_name(object: &DynamicObject, kind: Kind) -> Option<&str> {
    let is_of_kind =
        |it: &&OwnerReference| it.kind == kind.name && it.api_version == kind.resource().api_version;
    controller(object).filter(is_of_kind).map(|it| it.name.as_str())
}

pub fn controls(owner: &DynamicObject, object: &DynamicObject) -> bool {
    controller_uid(object) == owner.metadata.uid.as_deref()
}

pub fn template_name(pool: &DynamicObject) -> &str {
    text(&pool.data["spec"]["sandboxTemplateRef"]["name"])
}

pub fn pool_name(claim: &DynamicObject) -> &str {
    text(&claim.data["spec"]["warmPoolRef"]["name"])
}

/// The Sandbox that a claim's clients have been told of.
pub fn bound_name(claim: &DynamicObject) -> Option<&str> {
    claim.data["status"]["sandbox"]["name"].as_str()
}

/// The pool of a claim that has no Sandbox.
pub fn awaited_pool(claim: &DynamicObject) -> Option<&str> {
    bound_name(claim).is_none().then(|| pool_name(claim))
}
