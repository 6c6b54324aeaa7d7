//! The Sandboxes that a template describes.

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::resources::{
    BLUEPRINT_HASH, CREATED_BY, LAUNCH_TYPE, POD_TEMPLATE_HASH, POOL_HASH, SAFE_TO_EVICT, TEMPLATE_REF,
    TEMPLATE_REF_HASH, WARM_POOL, hash, name_hash,
};
use super::template::has_default_policy;
use crate::machinery::objects::items;

/// The metadata that says which template a Sandbox is of.
pub fn origin(template: &DynamicObject) -> Value {
    json!({
        "labels": {TEMPLATE_REF_HASH: name_hash(template)},
        "annotations": {TEMPLATE_REF: template.name_any()},
    })
}

pub fn spec(template: &DynamicObject) -> Value {
    let given = &template.data["spec"];
    let mut spec = json!({
        "podTemplate": given["podTemplate"],
        "volumeClaimTemplates": given["volumeClaimTemplates"],
        "service": given["service"],
    });
    let pod = &mut spec["podTemplate"]["spec"];
    if pod["automountServiceAccountToken"].is_null() {
        pod["automountServiceAccountToken"] = false.into();
    }
    // That policy keeps Pods from the cluster's own resolver.
    if has_default_policy(template) && pod["dnsPolicy"].is_null() {
        pod["dnsPolicy"] = "None".into();
        if pod["dnsConfig"]["nameservers"].is_null() {
            pod["dnsConfig"]["nameservers"] = json!(["8.8.8.8", "1.1.1.1"]);
        }
    }
    spec
}

/// Of what makes a pool's members stale when it changes, which no label or annotation does.
pub fn version(template: &DynamicObject) -> String {
    let spec = spec(template);
    let volumes =
        items(&spec["volumeClaimTemplates"]).iter().map(|it| json!([it["metadata"]["name"], it["spec"]]));
    let volumes: Value = volumes.collect();
    hash(&json!([template.name_any(), spec["podTemplate"]["spec"], volumes, spec["service"]]).to_string())
}

pub fn member(pool: &DynamicObject, template: &DynamicObject) -> Value {
    let (mut metadata, mut spec) = (origin(template), spec(template));
    metadata["generateName"] = format!("{}-", pool.name_any()).into();
    metadata["ownerReferences"] = WARM_POOL.owning(pool);
    for (label, value) in [
        (POOL_HASH, name_hash(pool)),
        (LAUNCH_TYPE, "warm".into()),
        (CREATED_BY, "controller".into()),
        (BLUEPRINT_HASH, version(template)),
        (POD_TEMPLATE_HASH, hash(&spec["podTemplate"].to_string())),
    ] {
        metadata["labels"][label] = value.into();
    }
    let evictable = &mut spec["podTemplate"]["metadata"]["annotations"][SAFE_TO_EVICT];
    if evictable.is_null() {
        *evictable = "true".into();
    }
    json!({"metadata": metadata, "spec": spec})
}
