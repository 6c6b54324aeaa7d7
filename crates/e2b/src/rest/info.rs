//! Calls that describe sandboxes.

use std::time::Duration;

use hibernal_api::ate::{ActorState, ActorTemplate, Resources};
use hibernal_api::hibernal::{ListUsageRequest, Usage};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::Status;

use super::Caller;
use super::snapshots::bare;
use crate::sandbox::{Sandbox, time};
use crate::tokens::Purpose;
use crate::wire::{self, Query, Response, rfc3339};
use hibernal_api::client::Result;

/// The SDKs enable every feature from this version on.
const ENVD_VERSION: &str = "0.6.4";
const CLIENT_ID: &str = "hibernal";
/// CPU use is measured over this long.
const SAMPLE_PERIOD: Duration = Duration::from_millis(100);

/// The size that a request asks for.
#[derive(Clone, Copy, Deserialize)]
pub struct Size {
    #[serde(rename = "cpuCount")]
    cpus: Option<i64>,
    #[serde(rename = "memoryMB")]
    mebibytes: Option<i64>,
}

impl Size {
    pub fn is_given(self) -> bool {
        self.cpus.or(self.mebibytes).is_some()
    }

    pub fn check(self, template: &ActorTemplate) -> Result<()> {
        let (cpus, mebibytes) = (cpus(limits(template)), limits(template).memory_bytes >> 20);
        if self.cpus.is_none_or(|it| it == cpus) && self.mebibytes.is_none_or(|it| it == mebibytes) {
            return Ok(());
        }
        Err(Status::invalid_argument(format!(
            "cpuCount and memoryMB are fixed by the template, at {cpus} and {mebibytes}; make one of another size"
        )))
    }
}

impl Caller {
    /// Only for a caller who has just made a call that needs an editor.
    pub fn handle(&self, sandbox: &Sandbox) -> Value {
        let token = |purpose| self.e2b.tokens.issue(sandbox.id, purpose);
        let tokens =
            json!({"envdAccessToken": token(Purpose::Envd), "trafficAccessToken": token(Purpose::Traffic)});
        joined(self.identity(sandbox), tokens)
    }

    /// It holds no token, since a viewer may ask.
    pub async fn show(&self, sandbox: &Sandbox) -> Result<Response> {
        let options = &sandbox.options;
        let mut details = json!({
            "allowInternetAccess": options.network.allow_internet_access,
            "network": {
                "allowOut": options.network.allow_out,
                "denyOut": options.network.deny_out,
                "allowPublicTraffic": options.public_ports && self.e2b.config.public_ports,
                "exposeLocalhostPorts": false,
            },
            "lifecycle": {
                "autoResume": options.auto_resume,
                "onTimeout": if options.auto_pause { "pause" } else { "kill" },
            },
        });
        if sandbox.deadline().is_none() && sandbox.state() == ActorState::Suspended {
            details["pauseMode"] = if sandbox.has_memory() { "full" } else { "filesystem" }.into();
        }
        let summary = self.summary(sandbox, limits(&self.template_of(sandbox).await?));
        Ok(wire::json(StatusCode::OK, &joined(summary, details)))
    }

    /// One sample, of now. No history is kept.
    pub async fn metrics(&self, sandbox: &Sandbox, query: &Query) -> Result<Response> {
        let wanted = query.parse("start")?.unwrap_or(0)..=query.parse("end")?.unwrap_or(i64::MAX);
        let usage = async || -> Result<_> {
            let request =
                ListUsageRequest { atespace: self.atespace.clone(), name: sandbox.key.name.to_string() };
            Ok(self.api.hibernal().list_usage(request).await?.into_inner().actors.pop())
        };
        let before = usage().await?.filter(|it| wanted.contains(&it.time.unwrap_or_default().seconds));
        tokio::time::sleep(SAMPLE_PERIOD).await;
        let samples = before.zip(usage().await?).map(|(before, after)| metric(&before, &after));
        Ok(wire::json(StatusCode::OK, &samples.as_slice()))
    }

    /// An empty one if it has been deleted.
    pub async fn template_of(&self, sandbox: &Sandbox) -> Result<ActorTemplate> {
        let name = sandbox.actor.actor_template.as_ref().map_or("", |template| &template.name);
        Ok(self.template(name).await?.unwrap_or_default())
    }

    fn identity(&self, sandbox: &Sandbox) -> Value {
        let config = &self.e2b.config;
        json!({
            "sandboxID": sandbox.id.to_string(),
            "templateID": sandbox.options.template,
            "alias": bare(&sandbox.options.template),
            "clientID": CLIENT_ID,
            "envdVersion": ENVD_VERSION,
            "domain": config.port.map_or(config.domain.clone(), |port| format!("{}:{port}", config.domain)),
        })
    }

    pub fn summary(&self, sandbox: &Sandbox, limits: Resources) -> Value {
        let summary = json!({
            "state": state(sandbox),
            "startedAt": rfc3339(sandbox.started()),
            "endAt": rfc3339(sandbox.end()),
            "expiresAt": sandbox.expiry().map(rfc3339),
            "pausedRetentionSeconds": sandbox.options.paused_retention_seconds,
            "cpuCount": cpus(limits),
            "memoryMB": limits.memory_bytes >> 20,
            "diskSizeMB": disk_bytes(limits) >> 20,
            "metadata": sandbox.options.metadata,
        });
        joined(self.identity(sandbox), summary)
    }
}

pub fn state(sandbox: &Sandbox) -> &'static str {
    if sandbox.deadline().is_some() { "running" } else { "paused" }
}

fn metric(before: &Usage, after: &Usage) -> Value {
    let spent = |usage: &Usage| Duration::try_from(usage.cpu_time.unwrap_or_default()).unwrap_or_default();
    let period =
        time(after.time).zip(time(before.time)).and_then(|(end, start)| end.duration_since(start).ok());
    let busy = spent(after).saturating_sub(spent(before)).div_duration_f64(period.unwrap_or(SAMPLE_PERIOD));
    let (limits, time) = (after.limits.unwrap_or_default(), before.time.unwrap_or_default());
    json!({
        "timestamp": time.to_string(),
        "timestampUnix": time.seconds,
        "cpuCount": cpus(limits),
        "cpuUsedPct": (100.0 * busy / cpus(limits).max(1) as f64).min(100.0),
        "memUsed": after.memory_bytes,
        "memCache": after.cache_bytes,
        "memTotal": limits.memory_bytes,
        "diskUsed": after.disk_bytes,
        "diskTotal": disk_bytes(limits),
    })
}

pub fn limits(template: &ActorTemplate) -> Resources {
    template.resources.and_then(|resources| resources.limits).unwrap_or_default()
}

fn cpus(limits: Resources) -> i64 {
    limits.cpu_millicores.saturating_add(999) / 1000
}

fn disk_bytes(limits: Resources) -> i64 {
    limits.disk_or_default()
}

fn joined(mut object: Value, more: Value) -> Value {
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    object
}
