//! Keeping a claim: bound to one Sandbox, reporting on it, and expiring.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject};
use serde_json::{Value, json};

use super::Leader;
use super::children::{children_of, delete_children};
use super::pod::is_serving;
use super::reporting::{expired, fault_in, mirrored, state};
use super::resources::{CLAIM, bound_name, text, time, time_until};
use crate::machinery::cache::{Key, Object};
use crate::machinery::conditions::{Unmet, condition_of, is_true};
use crate::machinery::objects::is_deleting;

impl Leader<'_> {
    pub(super) async fn keep_claim(&self, mut claim: Object) -> Result<()> {
        if expiry(&claim).is_some_and(|it| time_until(it).is_zero()) {
            return self.expire_claim(&claim).await;
        }
        self.wake_at_expiry(&claim);
        let sandbox = self.sandbox_of(&claim);
        let binding = sandbox.is_none().then(|| self.bindings.token());
        let outcome = match sandbox {
            _ if is_deleting(&claim) => Ok(None),
            Some(sandbox) => {
                let noted = self.note_choice(&mut claim, &sandbox.name_any()).await;
                noted.and(self.keep_pod_metadata(&claim, &sandbox).await).map(|()| None)
            }
            None => self.bind(&mut claim).await.map(Some),
        };
        let status = self.claim_status(&claim, fault_in(&outcome)?);
        // It may only now say when the Pod finished.
        let reported = self.report(&self.claims, &claim, status).await.inspect(|it| self.wake_at_expiry(it));
        drop(binding);
        // After the status, which is what a client waits for.
        if let Ok(Some((reason, message))) = &outcome {
            self.record(CLAIM, &claim, reason, message).await;
        }
        self.delete_surplus(&*reported?).await.and(outcome.map(drop))
    }

    async fn delete_surplus(&self, claim: &DynamicObject) -> Result<()> {
        let Some(its_own) = bound_name(claim) else { return Ok(()) };
        for surplus in children_of(claim, &self.sandboxes).iter().filter(|it| it.name_any() != its_own) {
            self.sandboxes.delete(surplus, DeleteParams::background()).await?;
        }
        Ok(())
    }

    fn sandbox_of(&self, claim: &DynamicObject) -> Option<Object> {
        let rank = |it: &Object| (it.metadata.name.as_deref() != bound_name(claim), is_deleting(it));
        children_of(claim, &self.sandboxes).into_iter().min_by_key(rank)
    }

    fn claim_status(&self, claim: &DynamicObject, fault: Option<Unmet>) -> Value {
        let unready = |reason: &str, message: &str| state(claim, "Ready", ["False", reason, message]);
        let fault = fault.map(|it| unready(it.reason, &it.message));
        let Some(sandbox) = self.sandbox_of(claim).filter(|it| !is_deleting(it)) else {
            return json!({"conditions": [fault.unwrap_or_else(|| unready("SandboxMissing", "it has no Sandbox"))]});
        };
        // The Sandbox's status may be older than the loss of its Pod.
        let is_outdated =
            is_true(&sandbox, "Ready") && !children_of(&sandbox, &self.pods).iter().any(|it| is_serving(it));
        let its_own = condition_of(&sandbox, "Ready").as_object().filter(|_| !is_outdated);
        let its_own =
            its_own.map(|it| ["status", "reason", "message"].map(|field| it.get(field).map_or("", text)));
        let ready = fault
            .or_else(|| Some(state(claim, "Ready", its_own?)))
            .unwrap_or_else(|| unready("SandboxNotReady", "its Sandbox is not ready"));
        let conditions = [Some(ready), mirrored(claim, condition_of(&sandbox, "Finished"))];
        let status = &sandbox.data["status"];
        json!({
            "conditions": Value::from_iter(conditions.into_iter().flatten()),
            "sandbox": {"name": sandbox.name_any(), "podIPs": status["podIPs"], "serviceFQDN": status["serviceFQDN"]},
        })
    }

    fn wake_at_expiry(&self, claim: &DynamicObject) {
        if let Some(expiry) = expiry(claim) {
            self.queues.claims.add_after(Key::of(claim), time_until(expiry));
        }
    }

    async fn expire_claim(&self, claim: &Object) -> Result<()> {
        let status = expired(claim, "ClaimExpired", "its lifecycle has ended");
        let claim = self.report(&self.claims, claim, status).await?;
        match claim.data["spec"]["lifecycle"]["shutdownPolicy"].as_str() {
            Some("Delete") => self.claims.delete(&claim, DeleteParams::background()).await,
            Some("DeleteForeground") => self.claims.delete(&claim, DeleteParams::foreground()).await,
            _ => delete_children(&claim, &self.sandboxes).await,
        }
    }
}

fn expiry(claim: &DynamicObject) -> Option<Timestamp> {
    let lifecycle = &claim.data["spec"]["lifecycle"];
    let finished = time(&condition_of(claim, "Finished")["lastTransitionTime"]);
    let lasts = lifecycle["ttlSecondsAfterFinished"].as_u64().map(Duration::from_secs);
    let after_finishing = finished.zip(lasts).and_then(|(finished, lasts)| finished.checked_add(lasts).ok());
    time(&lifecycle["shutdownTime"]).into_iter().chain(after_finishing).min()
}
