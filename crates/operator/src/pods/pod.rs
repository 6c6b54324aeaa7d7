//! A Sandbox's Pod. Its spec is passed through as JSON, so it may use fields newer than this program.

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::resources::{
    CLAIM, CLAIM_UID, EXTENSIONS, GROUP, NAME_HASH, POOL_HASH, TEMPLATE_REF_HASH, Texts, WARM_POOL,
    controller_name, name_hash, text, texts,
};
use crate::machinery::conditions::is_true;
use crate::machinery::objects::{is_deleting, items};
use crate::machinery::patch;

const PROPAGATED_LABELS: &str = "agents.x-k8s.io/propagated-labels";
const PROPAGATED_ANNOTATIONS: &str = "agents.x-k8s.io/propagated-annotations";
/// Policies select by these, so a Pod has them only from a pool's or a claim's Sandbox.
const INHERITED: [&str; 3] = [TEMPLATE_REF_HASH, POOL_HASH, CLAIM_UID];

pub fn manifest(sandbox: &DynamicObject) -> Value {
    let mut spec = sandbox.data["spec"]["podTemplate"]["spec"].clone();
    for entry in items(&sandbox.data["spec"]["volumeClaimTemplates"]) {
        let name = &entry["metadata"]["name"];
        let claimed =
            json!({"name": name, "persistentVolumeClaim": {"claimName": volume_claim_name(sandbox, entry)}});
        let others = items(&spec["volumes"]).iter().filter(|it| it["name"] != *name);
        spec["volumes"] = others.cloned().chain([claimed]).collect();
    }
    json!({"metadata": metadata(sandbox, Texts::new(), Texts::new()), "spec": spec})
}

pub fn volume_claim_name(sandbox: &DynamicObject, entry: &Value) -> String {
    format!("{}-{}", text(&entry["metadata"]["name"]), sandbox.name_any())
}

/// What brings a live Pod's labels and annotations up to date. Those that others gave it stay.
pub fn metadata_patch(sandbox: &DynamicObject, pod: &DynamicObject) -> Option<Value> {
    let wanted = metadata(sandbox, pod.labels().clone(), pod.annotations().clone());
    let patch = patch::between(&json!({"labels": pod.labels(), "annotations": pod.annotations()}), &wanted)?;
    Some(json!({"metadata": patch}))
}

fn metadata(sandbox: &DynamicObject, mut labels: Texts, mut annotations: Texts) -> Value {
    let given = &sandbox.data["spec"]["podTemplate"]["metadata"];
    let [earlier_labels, earlier_annotations] =
        [PROPAGATED_LABELS, PROPAGATED_ANNOTATIONS].map(|it| annotations.remove(it).unwrap_or_default());
    let lists = [
        (PROPAGATED_LABELS, propagate(&given["labels"], &earlier_labels, &mut labels)),
        (PROPAGATED_ANNOTATIONS, propagate(&given["annotations"], &earlier_annotations, &mut annotations)),
    ];
    annotations
        .extend(lists.into_iter().filter(|(_, keys)| !keys.is_empty()).map(|(it, keys)| (it.into(), keys)));

    labels.retain(|key, _| !INHERITED.contains(&key.as_str()));
    if controller_name(sandbox, CLAIM).or(controller_name(sandbox, WARM_POOL)).is_some() {
        labels.extend(
            sandbox.labels().clone().into_iter().filter(|(key, _)| INHERITED.contains(&key.as_str())),
        );
    }
    labels.insert(NAME_HASH.into(), name_hash(sandbox));
    json!({"labels": labels, "annotations": annotations})
}

/// Replaces the `earlier` keys with those `given`, and lists these.
fn propagate(given: &Value, earlier: &str, onto: &mut Texts) -> String {
    let mut given = texts(given);
    given.retain(|key, _| !matches!(key.split_once('/'), Some((GROUP | EXTENSIONS, _))));
    onto.retain(|key, _| !earlier.split(',').any(|it| it == key));
    let keys = given.keys().map(String::as_str).collect::<Vec<_>>().join(",");
    onto.extend(given);
    keys
}

pub fn addresses(pod: &DynamicObject) -> Vec<&Value> {
    items(&pod.data["status"]["podIPs"]).iter().map(|it| &it["ip"]).collect()
}

/// A Pod that is being deleted stays Ready until its containers end, but is no use to a client.
pub fn is_serving(pod: &DynamicObject) -> bool {
    let is_running = pod.data["status"]["phase"] == "Running" && !is_deleting(pod);
    is_running && is_true(pod, "Ready") && !addresses(pod).is_empty()
}
