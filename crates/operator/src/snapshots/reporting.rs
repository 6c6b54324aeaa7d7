//! Telling users: in a condition, and in an event when it is news.

use anyhow::Result;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::Agent;
use crate::machinery::cache::{Cache, Object};
use crate::machinery::conditions::{condition_of, stated};
use crate::machinery::events::{self, Severity};
use crate::machinery::objects::Kind;

/// What a condition is to say.
pub struct Finding {
    holds: bool,
    reason: &'static str,
    message: String,
    event: Option<Severity>,
}

impl Finding {
    pub fn met(reason: &'static str, message: impl Into<String>) -> Self {
        Self { holds: true, reason, message: message.into(), event: None }
    }

    /// Not met, and nobody need act.
    pub fn unmet(reason: &'static str, message: impl Into<String>) -> Self {
        Self { holds: false, ..Self::met(reason, message) }
    }

    pub fn fault(reason: &'static str, cause: impl std::fmt::Display) -> Self {
        Self { event: Some(Severity::Warning), ..Self::unmet(reason, format!("{cause:#}")) }
    }

    pub fn announced(self) -> Self {
        Self { event: Some(Severity::Normal), ..self }
    }

    pub fn is_news(&self, object: &DynamicObject, name: &str) -> bool {
        let earlier = condition_of(object, name);
        earlier["reason"] != self.reason || earlier["message"] != self.message
    }

    pub fn condition(&self, object: &DynamicObject, name: &str) -> Value {
        let what = [if self.holds { "True" } else { "False" }, self.reason, &self.message];
        stated(object, &object.data["status"]["conditions"], name, what)
    }
}

impl Agent {
    /// Makes the status `more` and this one condition.
    pub(super) async fn report(
        &self,
        cache: &Cache,
        object: &Object,
        name: &str,
        finding: Finding,
        mut more: Value,
    ) -> Result<Object> {
        more["conditions"] = json!([finding.condition(object, name)]);
        more["observedGeneration"] = object.metadata.generation.into();
        let written = cache.set_status(object, &more).await?;
        if finding.is_news(object, name) {
            self.announce(cache.kind, object, &finding).await;
        }
        Ok(written)
    }

    pub(super) async fn announce(&self, kind: Kind, object: &DynamicObject, finding: &Finding) {
        if let Some(severity) = finding.event {
            events::record(&self.client, kind, object, severity, finding.reason, &finding.message).await;
        }
    }
}
