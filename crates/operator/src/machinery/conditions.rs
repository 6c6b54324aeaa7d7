//! The conditions in a status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::objects::items;

/// Why a condition is false.
#[derive(Clone, Debug)]
pub struct Unmet {
    pub reason: &'static str,
    pub message: String,
}

impl Unmet {
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

impl std::fmt::Display for Unmet {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Unmet {}

/// When it is true, its reason is its name.
pub fn condition(of: &DynamicObject, earlier: &Value, name: &str, unmet: Option<&Unmet>) -> Value {
    let (status, reason, message) = unmet.map_or(("True", name, ""), |it| ("False", it.reason, &it.message));
    stated(of, earlier, name, [status, reason, message])
}

/// It keeps the time that it has in `earlier`, unless its status has changed.
pub fn stated(
    of: &DynamicObject,
    earlier: &Value,
    name: &str,
    [status, reason, message]: [&str; 3],
) -> Value {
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

/// One of `status.conditions`, or null.
pub fn condition_of<'a>(object: &'a DynamicObject, name: &str) -> &'a Value {
    let conditions = items(&object.data["status"]["conditions"]);
    conditions.iter().find(|it| it["type"] == name).unwrap_or(&Value::Null)
}

pub fn is_true(object: &DynamicObject, name: &str) -> bool {
    condition_of(object, name)["status"] == "True"
}
