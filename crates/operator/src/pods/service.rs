//! The headless Service that gives a Sandbox a name which outlasts its Pods.

use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::resources::{NAME_HASH, name_hash};
use crate::machinery::objects::items;
use crate::machinery::patch;

pub fn manifest(sandbox: &DynamicObject) -> Value {
    let mut spec = changeable(sandbox);
    spec["clusterIP"] = "None".into();
    json!({"spec": spec})
}

pub fn spec_patch(sandbox: &DynamicObject, service: &DynamicObject) -> Option<Value> {
    let spec = &service.data["spec"];
    let patch =
        patch::between(&json!({"selector": spec["selector"], "ports": spec["ports"]}), &changeable(sandbox))?;
    Some(json!({"spec": patch}))
}

fn changeable(sandbox: &DynamicObject) -> Value {
    let ports = ports(&sandbox.data["spec"]["podTemplate"]["spec"]);
    json!({"selector": {NAME_HASH: name_hash(sandbox)}, "ports": (!ports.is_empty()).then_some(ports)})
}

/// Containers may repeat a port or a name, which a Service may not.
fn ports(pod: &Value) -> Vec<Value> {
    let sidecars = items(&pod["initContainers"]).iter().filter(|it| it["restartPolicy"] == "Always");
    let mut ports = Vec::<Value>::new();
    for declared in items(&pod["containers"]).iter().chain(sidecars).flat_map(|it| items(&it["ports"])) {
        let given = |field: &str| declared[field].as_str().filter(|it| !it.is_empty());
        let (number, protocol) = (&declared["containerPort"], given("protocol").unwrap_or("TCP"));
        if !ports.iter().any(|it| it["port"] == *number && it["protocol"] == protocol) {
            let name = given("name").filter(|name| !ports.iter().any(|it| it["name"] == *name));
            let name = name.map_or_else(|| format!("p-{number}-{}", protocol.to_lowercase()), String::from);
            ports.push(json!({"name": name, "port": number, "targetPort": number, "protocol": protocol}));
        }
    }
    ports
}
