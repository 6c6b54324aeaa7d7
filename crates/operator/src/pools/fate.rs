//! Whether a worker Pod is dead. Deleting its worker lets its actors run elsewhere, so a guess will not do.
//!
//! That a Pod was deleted, even by force, or that its Node is silent, says nothing of its processes. Only
//! its kubelet knows, or whoever can tell that the machine itself is off.

use serde_json::Value;

use crate::machinery::objects::items;

/// By the kubelet's word. The Pod collector also marks Pods as failed, without having seen them.
pub fn has_ended(pod: &Value) -> bool {
    let status = &pod["status"];
    (status["phase"] == "Succeeded" || status["phase"] == "Failed")
        && !items(&status["containerStatuses"]).iter().any(|it| it["state"]["running"].is_object())
        && !items(&status["conditions"]).iter().any(|it| it["reason"] == "DeletionByPodGC")
}

/// The two ways in which Kubernetes is told that a machine is off.
pub fn is_off(node: Option<&Value>) -> bool {
    node.is_none_or(|node| {
        items(&node["spec"]["taints"]).iter().any(|it| it["key"] == "node.kubernetes.io/out-of-service")
    })
}
