//! Telling users how a pass went: in a condition, and in an event when that changes for the worse.

use anyhow::{Result, bail};
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::Leader;
use super::resources::text;
use crate::machinery::cache::{Cache, Object, Overtaken};
use crate::machinery::conditions::{Unmet, condition_of, stated};
use crate::machinery::events::{self, Severity};
use crate::machinery::objects::{Kind, Refusal};

pub const CREATE_PENDING: &str = "SandboxCreatePending";
pub const INVALID_CONFIGURATION: &str = "InvalidConfiguration";
/// The reasons that need someone to act.
const WARNINGS: [&str; 10] = [
    "EnvVarsInjectionRejected",
    INVALID_CONFIGURATION,
    "InvalidMetadata",
    "MultiplePods",
    "PodFailed",
    "ReconcilerError",
    "TemplateNotFound",
    "VolumeClaimTemplatesError",
    "WarmPoolNotFound",
    "WarmPoolNotProgressing",
];
const NOTICES: [&str; 3] = ["ClaimExpired", "SandboxExpired", "WarmPoolProgressing"];

/// What a condition should say of a step. A step that was merely overtaken ends the pass.
pub fn fault_in<T>(outcome: &Result<T>) -> Result<Option<Unmet>> {
    let Err(error) = outcome else { return Ok(None) };
    if let Some(unmet) = error.downcast_ref::<Unmet>() {
        return Ok(Some(unmet.clone()));
    }
    if error.is::<Overtaken>() {
        bail!(Overtaken);
    }
    let is_invalid = error.downcast_ref().is_some_and(Refusal::is_invalid);
    Ok(Some(Unmet::new(
        if is_invalid { INVALID_CONFIGURATION } else { "ReconcilerError" },
        format!("{error:#}"),
    )))
}

/// A condition for `object`, from its status, reason and message.
pub fn state(object: &DynamicObject, name: &str, what: [&str; 3]) -> Value {
    stated(object, &object.data["status"]["conditions"], name, what)
}

/// True for the reason `met`, unless it is unmet.
pub fn verdict(object: &DynamicObject, name: &str, met: &str, unmet: Option<&Unmet>) -> Value {
    state(object, name, unmet.map_or(["True", met, ""], |it| ["False", it.reason, &it.message]))
}

/// Another object's condition, with its own time.
pub fn mirrored(object: &DynamicObject, condition: &Value) -> Option<Value> {
    let mut copy = condition.as_object()?.clone();
    copy.insert("observedGeneration".into(), object.metadata.generation.into());
    Some(copy.into())
}

/// The status of what has expired. Finished stays, since the expiry may rest on it.
pub fn expired(object: &DynamicObject, reason: &str, message: &str) -> Value {
    let ready = state(object, "Ready", ["False", reason, message]);
    let conditions = [Some(ready), mirrored(object, condition_of(object, "Finished"))];
    json!({"conditions": Value::from_iter(conditions.into_iter().flatten())})
}

impl Leader<'_> {
    /// Writes the status. Events come from the first of its conditions.
    pub(super) async fn report(&self, cache: &Cache, object: &Object, status: Value) -> Result<Object> {
        let written = cache.set_status(object, &status).await;
        let headline = &status["conditions"][0];
        let earlier = condition_of(object, text(&headline["type"]));
        let (reason, message) = (text(&headline["reason"]), text(&headline["message"]));
        let is_news = earlier["reason"] != reason || earlier["message"] != message;
        // To have begun well is no news.
        let is_notice = NOTICES.contains(&reason) && (headline["status"] == "False" || !earlier.is_null());
        let is_overtaken = written.as_ref().is_err_and(|error| error.is::<Overtaken>());
        if is_news && !is_overtaken && (is_notice || WARNINGS.contains(&reason)) {
            self.record(cache.kind, object, reason, message).await;
        }
        written
    }

    pub(super) async fn record(&self, kind: Kind, object: &DynamicObject, reason: &str, message: &str) {
        let severity = if WARNINGS.contains(&reason) { Severity::Warning } else { Severity::Normal };
        events::record(&self.model.operator.client, kind, object, severity, reason, message).await;
    }
}
