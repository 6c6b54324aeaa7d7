//! Kubernetes' events.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::DynamicObject;
use kube::{Client, ResourceExt};
use serde::Serialize;
use serde_json::json;

use super::objects::Kind;

const EVENT: Kind = Kind::new("", "Event", "events");

#[derive(Clone, Copy, Serialize)]
pub enum Severity {
    Normal,
    /// Someone needs to act.
    Warning,
}

/// One that cannot be written is only logged.
pub async fn record(
    client: &Client,
    kind: Kind,
    object: &DynamicObject,
    severity: Severity,
    reason: &str,
    message: &str,
) {
    let (name, namespace, now) = (object.name_any(), object.namespace(), Time(Timestamp::now()));
    let event = json!({
        "metadata": {"generateName": format!("{name}-")},
        "involvedObject": {
            "apiVersion": kind.resource().api_version,
            "kind": kind.name,
            "namespace": namespace,
            "name": name,
            "uid": object.uid(),
        },
        "type": severity,
        "reason": reason,
        "message": message,
        "source": {"component": "hibernal-operator"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    if let Err(error) =
        EVENT.within(client, namespace.as_deref().unwrap_or("default")).create("", event).await
    {
        tracing::warn!("{error:#}");
    }
}
