//! What a Pod's spec says about its snapshots.

use anyhow::{Result, bail, ensure};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use crate::machinery::objects::items;
use crate::pods::resources::text;

/// What a restored process keeps as it was, so that a change could not reach it.
const POD_FIELDS: [&str; 5] =
    ["runtimeClassName", "securityContext", "serviceAccountName", "shareProcessNamespace", "hostNetwork"];
const CONTAINER_FIELDS: [&str; 11] = [
    "name",
    "image",
    "command",
    "args",
    "workingDir",
    "env",
    "envFrom",
    "securityContext",
    "stdin",
    "tty",
    "restartPolicy",
];
const MOUNT_FIELDS: [&str; 4] = ["mountPath", "subPath", "subPathExpr", "readOnly"];

/// A snapshot fits the Pods that have the same one.
pub fn spec_hash(pod: &DynamicObject) -> String {
    let spec = &pod.data["spec"];
    let pick = |of: &Value, fields: &[&str]| Value::from_iter(fields.iter().map(|it| of[it].clone()));
    // Not the volumes themselves: a token's has a random name, and a claim's is named for its Sandbox.
    let empty_dirs = empty_dirs(pod);
    let mount =
        |it: &Value| json!([pick(it, &MOUNT_FIELDS), empty_dirs.iter().find(|name| it["name"] == **name)]);
    let container = |it| {
        json!([pick(it, &CONTAINER_FIELDS), Value::from_iter(items(&it["volumeMounts"]).iter().map(mount))])
    };
    let for_gvisor = pod.annotations().iter().filter(|(key, _)| key.starts_with("dev.gvisor."));
    let distilled = json!([
        pick(spec, &POD_FIELDS),
        Value::from_iter(items(&spec["initContainers"]).iter().map(container)),
        Value::from_iter(items(&spec["containers"]).iter().map(container)),
        for_gvisor.collect::<Vec<_>>(),
    ]);
    blake3::hash(distilled.to_string().as_bytes()).to_hex()[..32].into()
}

/// gVisor runs none of a Pod's containers until all are restored, so the kubelet must not wait on one.
pub fn check_restorable(pod: &DynamicObject) -> Result<()> {
    let containers = lasting(pod);
    for (place, container) in containers.iter().enumerate() {
        let name = text(&container["name"]);
        ensure!(
            place + 1 == containers.len() || container["lifecycle"]["postStart"].is_null(),
            "container {name} has a postStart hook, which cannot run until the last container is restored"
        );
    }
    if let Some(sidecar) = init_containers(pod).iter().find(|it| !it["startupProbe"].is_null()) {
        let name = text(&sidecar["name"]);
        bail!("sidecar {name} has a startupProbe, which cannot pass until the last container is restored");
    }
    if let Some(key) = pod.annotations().keys().find(|key| key.starts_with("dev.gvisor.spec.mount.")) {
        bail!("the annotation {key} moves a volume into gVisor, which snapshots do not support");
    }
    Ok(())
}

/// The containers that are in a snapshot, in the order that they start.
pub fn lasting(pod: &DynamicObject) -> Vec<&Value> {
    let sidecars = init_containers(pod).iter().filter(|it| is_sidecar(it));
    sidecars.chain(items(&pod.data["spec"]["containers"])).collect()
}

/// The names of those that had ended by then.
pub fn finished(pod: &DynamicObject) -> Vec<String> {
    init_containers(pod).iter().filter(|it| !is_sidecar(it)).map(|it| text(&it["name"]).into()).collect()
}

/// The kubelet makes only those that are mounted.
pub fn empty_dirs(pod: &DynamicObject) -> Vec<&str> {
    let spec = &pod.data["spec"];
    let containers = init_containers(pod).iter().chain(items(&spec["containers"]));
    let mounted: Vec<_> =
        containers.flat_map(|it| items(&it["volumeMounts"])).map(|it| &it["name"]).collect();
    let is_wanted = |it: &&Value| it["emptyDir"].is_object() && mounted.contains(&&it["name"]);
    items(&spec["volumes"]).iter().filter(is_wanted).map(|it| text(&it["name"])).collect()
}

fn init_containers(pod: &DynamicObject) -> &[Value] {
    items(&pod.data["spec"]["initContainers"])
}

fn is_sidecar(init_container: &Value) -> bool {
    init_container["restartPolicy"] == "Always"
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(spec: Value) -> DynamicObject {
        DynamicObject { types: None, metadata: Default::default(), data: json!({"spec": spec}) }
    }

    #[test]
    fn the_hash_follows_what_a_process_keeps() {
        let hash = |volume: &str, kind: &str, more: Value| {
            let mut main = json!({"name": "main", "volumeMounts": [{"name": volume, "mountPath": "/v"}]});
            main.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
            spec_hash(&pod(json!({"containers": [main], "volumes": [{"name": volume, kind: {}}]})))
        };
        let first = hash("token-a", "projected", json!({}));
        assert_eq!(first, hash("token-b", "projected", json!({"resources": {"limits": {"cpu": "1"}}})));
        assert_ne!(first, hash("token-a", "emptyDir", json!({})));
        assert_ne!(first, hash("token-a", "projected", json!({"securityContext": {"runAsUser": 1}})));
    }

    #[test]
    fn a_pod_whose_restore_would_wait_for_itself_is_refused() {
        let (plain, hooked) = (json!({"name": "a"}), json!({"name": "b", "lifecycle": {"postStart": {}}}));
        let probed = json!({"name": "c", "restartPolicy": "Always", "startupProbe": {}});
        let fault = |spec| check_restorable(&pod(spec)).err().map(|it| it.to_string()).unwrap_or_default();
        assert_eq!(fault(json!({"containers": [plain, hooked]})), "");
        assert!(fault(json!({"containers": [hooked, plain]})).contains("b has a postStart"));
        assert!(
            fault(json!({"initContainers": [probed], "containers": [plain]}))
                .contains("c has a startupProbe")
        );
    }
}
