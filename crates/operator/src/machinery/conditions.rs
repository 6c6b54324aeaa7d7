//! The conditions in a status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::objects::items;

/// Why a condition is false.
#[derive(Debug)]
pub struct Unmet {
    pub reason: &'static str,
    pub message: String,
}

impl Unmet {
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

/// It keeps the time that it has in `earlier`, unless its status has changed.
pub fn condition(of: &DynamicObject, earlier: &Value, name: &str, unmet: Option<&Unmet>) -> Value {
    let (status, reason, message) = unmet.map_or(("True", name, ""), |it| ("False", it.reason, &it.message));
    let same = items(earlier).iter().find(|it| it["type"] == name && it["status"] == status);
    let since = same.map_or_else(|| json!(Time(Timestamp::now())), |it| it["lastTransitionTime"].clone());
    json!({
        "type": name,
        "status": status,
        "reason": reason,
        "message": message,
        "observedGeneration": of.metadata.generation,
        "lastTransitionTime": since,
    })
}
