//! Suspending a Sandbox that no router has used for a while.
//!
//! The time of its last use is an annotation, which works as a lease. A router forwards a request only
//! in the first part of the timeout, and renews it for as long as requests are open. Both it and the
//! leader name the version that they change, so a request and a suspension cannot both go ahead.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::Leader;
use super::reporting::INVALID_CONFIGURATION;
use super::resources::{SANDBOX, WARM_POOL, controller_name, time, time_until};
use crate::machinery::cache::{Key, Object};
use crate::machinery::conditions::{Unmet, condition_of, is_true};

const TIMEOUT: &str = "hibernal/idle-timeout";
const LAST_USED: &str = "hibernal.internal/last-used";
const SHORTEST: Duration = Duration::from_secs(5);
const LONGEST: Duration = Duration::from_hours(24 * 365);
/// The rest of the timeout is room for a slow API server, and for clocks that differ.
const RENEWALS_PER_TIMEOUT: u32 = 4;

/// `None` unless it has opted in.
pub fn timeout(sandbox: &DynamicObject) -> Result<Option<Duration>> {
    let of_pod = sandbox.data["spec"]["podTemplate"]["metadata"]["annotations"][TIMEOUT].as_str();
    let Some(text) = sandbox.annotations().get(TIMEOUT).map(String::as_str).or(of_pod) else {
        return Ok(None);
    };
    let timeout = humantime::parse_duration(text).ok().filter(|it| (SHORTEST..=LONGEST).contains(it));
    let invalid = || format!("{TIMEOUT} is {text:?}; give a time from 5s to 365d, such as 10m");
    Ok(Some(timeout.ok_or_else(|| Unmet::new(INVALID_CONFIGURATION, invalid()))?))
}

/// How long a router may go on before it must [`note_use`], if it ever must.
pub fn renewal_in(sandbox: &DynamicObject) -> Option<Duration> {
    let period = timeout(sandbox).ok()?? / RENEWALS_PER_TIMEOUT;
    Some(last_used(sandbox).map_or(Duration::ZERO, |used| left(used, period)))
}

/// A patch.
pub fn note_use() -> Value {
    json!({"metadata": {"annotations": {LAST_USED: Timestamp::now().to_string()}}})
}

fn last_used(sandbox: &DynamicObject) -> Option<Timestamp> {
    sandbox.annotations().get(LAST_USED)?.parse().ok()
}

fn left(since: Timestamp, period: Duration) -> Duration {
    since.checked_add(period).map_or(period, time_until)
}

impl Leader<'_> {
    /// For a Sandbox whose status is current.
    pub(super) async fn suspend_if_idle(&self, sandbox: &Object) -> Result<()> {
        let is_in_service = is_true(sandbox, "Ready") && controller_name(sandbox, WARM_POOL).is_none();
        let Some(timeout) = timeout(sandbox)?.filter(|_| is_in_service) else { return Ok(()) };
        // Its time in a pool does not count.
        let Some(used) = last_used(sandbox) else {
            return self.sandboxes.change(sandbox, note_use()).await.map(drop);
        };
        let ready = time(&condition_of(sandbox, "Ready")["lastTransitionTime"]).unwrap_or(used);
        match left(used.max(ready), timeout) {
            Duration::ZERO => {
                self.sandboxes.change(sandbox, json!({"spec": {"operatingMode": "Suspended"}})).await?;
                let message =
                    format!("suspended after {} with no request", humantime::format_duration(timeout));
                self.record(SANDBOX, sandbox, "SandboxIdle", &message).await;
            }
            left => self.queues.sandboxes.add_after(Key::of(sandbox), left),
        }
        Ok(())
    }
}
