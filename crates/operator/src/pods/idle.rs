//! Suspending a Sandbox that no router has used for a while.
//!
//! The time of its last use is an annotation, which works as a lease. A router renews it before it forwards
//! a request, unless it is recent, and for as long as requests are open. Both it and the leader name the
//! version that they change, so a request and a suspension cannot both go ahead.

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
const RENEWALS_PER_TIMEOUT: u32 = 8;
/// A new leader may follow an outage of the API server, in which no use could be noted.
const GRACE: Duration = Duration::from_mins(1);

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

/// A patch. It names the timeout, since under another one routers may have renewed less often.
pub fn note_use(sandbox: &DynamicObject) -> Value {
    let note = timeout(sandbox).ok().flatten().map(|it| format!("{} {it:?}", Timestamp::now()));
    json!({"metadata": {"annotations": {LAST_USED: note}}})
}

fn last_used(sandbox: &DynamicObject) -> Option<Timestamp> {
    let under = format!(" {:?}", timeout(sandbox).ok()??);
    sandbox.annotations().get(LAST_USED)?.strip_suffix(&under)?.parse().ok()
}

fn left(since: Timestamp, period: Duration) -> Duration {
    since.checked_add(period).map_or(period, time_until)
}

impl Leader<'_> {
    /// For a Sandbox whose status is current.
    pub(super) async fn suspend_if_idle(&self, sandbox: &Object) -> Result<()> {
        // Its time in a pool does not count.
        if !is_true(sandbox, "Ready") || controller_name(sandbox, WARM_POOL).is_some() {
            return Ok(());
        }
        let (timeout, used) = match (timeout(sandbox)?, last_used(sandbox)) {
            (Some(timeout), Some(used)) => (timeout, used),
            (None, _) if !sandbox.annotations().contains_key(LAST_USED) => return Ok(()),
            _ => return self.sandboxes.change(sandbox, note_use(sandbox)).await.map(drop),
        };
        let ready = time(&condition_of(sandbox, "Ready")["lastTransitionTime"]).unwrap_or(used);
        // A router that stopped may have taken the news of one period with it.
        let idle = left(used.max(ready), timeout + timeout / RENEWALS_PER_TIMEOUT);
        match idle.max(left(self.since, timeout.min(GRACE))) {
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
