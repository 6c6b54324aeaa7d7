//! Giving a claim its Sandbox, from the pool or from cold.
//!
//! Each write names the version that was read, so these hold across a crash, and against a former leader
//! whose calls are still in flight.
//!
//! - The Sandbox is made, or its owner is changed. So a Sandbox goes to one claim, and always has an owner.
//! - The claim is annotated with the Sandbox's name meanwhile, and a later pass finishes that choice.
//! - The claim's status names one Sandbox, and keeps to it. Another that a late write gives it is deleted,
//!   and no client has heard of that one.

use std::cell::RefCell;
use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject};
use serde_json::{Value, json};

use super::children::in_the_way;
use super::members::{self, Freshness};
use super::pod_metadata::{ADDED, Merged};
use super::reporting::CREATE_PENDING;
use super::resources::{
    BLUEPRINT_HASH, CLAIM, CLAIM_UID, CREATED_BY, LAUNCH_TYPE, POD_TEMPLATE_HASH, POOL_HASH, SANDBOX_NAME,
    TEMPLATE_REF, age, bound_name, controls, pool_name,
};
use super::{Leader, blueprint, injection};
use crate::machinery::cache::{Key, Object, Overtaken};
use crate::machinery::conditions::Unmet;
use crate::machinery::objects::is_deleting;
use crate::machinery::patch;

/// Until it is this old, a claim waits for a member that is starting.
const WAIT_FOR_MEMBER: Duration = Duration::from_secs(2);
const LONGEST_YIELD: Duration = Duration::from_millis(20);

struct Reservation<'a>(&'a RefCell<HashSet<Key>>, Key);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.0.borrow_mut().remove(&self.1);
    }
}

impl Leader<'_> {
    /// A client waits for its claim, and the writes that an adoption sets off would slow the claim's last.
    pub(super) async fn yield_to_claims(&self) {
        let _ = tokio::time::timeout(LONGEST_YIELD, self.bindings.wait()).await;
    }

    /// Gives the reason and the message of an event. `claim` is kept up to date, even on failure.
    pub(super) async fn bind(&self, claim: &mut Object) -> Result<(&'static str, String)> {
        let name = pool_name(claim);
        let Some(pool) = self.pools.find(&Key::beside(claim, name)).await?.filter(|it| !is_deleting(it))
        else {
            bail!(Unmet::new("WarmPoolNotFound", format!("there is no SandboxWarmPool {name}")));
        };
        let template = self.template_of(&pool).await?;
        let merged = self.merge_pod_metadata(claim, &template.data["spec"]["podTemplate"]["metadata"])?;
        let spec = injection::spec(claim, &template)?;

        let member = self.choose(claim, &pool, &Freshness::new(&pool, blueprint::version(&template))).await?;
        // A member from the pool's former template stays under that one's policy.
        let origin = member
            .as_ref()
            .and_then(|it| self.templates.get(&Key::beside(it, it.annotations().get(TEMPLATE_REF)?)));
        let metadata = metadata(claim, &origin.filter(|it| !is_deleting(it)).unwrap_or(template), &merged);
        let key = Key::of(member.as_ref().unwrap_or(claim));
        self.reserved.borrow_mut().insert(key.clone());
        let _reservation = Reservation(&self.reserved, key.clone());
        // It may have lost its Sandbox by being deleted, which this write finds out.
        if bound_name(claim).is_some() {
            self.note_choice(claim, &key.name).await?;
        }
        let as_read = claim.clone();
        let provide = async {
            if let Some(member) = member {
                self.adopt(&member, metadata, merged).await?;
                Ok(("SandboxAdopted", format!("took Sandbox {} from the pool {}", key.name, pool.name_any())))
            } else {
                self.start_cold(&as_read, metadata, spec, merged).await?;
                Ok(("SandboxProvisioned", format!("made Sandbox {}", key.name)))
            }
        };
        let (provided, noted) = tokio::join!(biased; provide, self.note_choice(claim, &key.name));
        noted.and(provided)
    }

    pub(super) async fn note_choice(&self, claim: &mut Object, sandbox: &str) -> Result<()> {
        if claim.annotations().get(SANDBOX_NAME).is_none_or(|noted| noted != sandbox) {
            let choice = json!({"metadata": {"annotations": {SANDBOX_NAME: sandbox}}});
            *claim = self.claims.change(claim, choice).await?;
        }
        Ok(())
    }

    /// `None` for a cold start.
    async fn choose(
        &self,
        claim: &DynamicObject,
        pool: &DynamicObject,
        freshness: &Freshness,
    ) -> Result<Option<Object>> {
        let may_adopt = !injection::is_asked_for(claim);
        if let Some(chosen) = claim.annotations().get(SANDBOX_NAME) {
            match self.sandboxes.find(&Key::beside(claim, chosen)).await? {
                Some(sandbox) if controls(claim, &sandbox) => bail!(Overtaken),
                Some(member) if controls(pool, &member) && !is_deleting(&member) => {
                    if freshness.rules_out(&member) {
                        self.sandboxes.delete(&member, DeleteParams::background()).await?;
                    } else if may_adopt {
                        return Ok(Some(member));
                    }
                }
                _ => {}
            }
        }
        let mut free = if may_adopt { self.members(pool) } else { Vec::new() };
        free.retain(|it| !freshness.rules_out(it) && !self.reserved.borrow().contains(&Key::of(it)));
        let (best, wait) = (members::best(&free), WAIT_FOR_MEMBER.saturating_sub(age(claim)));
        if best.is_none() && !free.is_empty() && !wait.is_zero() {
            self.queues.claims.add_after(Key::of(claim), wait);
            bail!(Unmet::new(CREATE_PENDING, "no member of its pool has an address yet"));
        }
        Ok(best.cloned())
    }

    async fn adopt(&self, member: &Object, mut metadata: Value, merged: Merged) -> Result<()> {
        for label in [POOL_HASH, BLUEPRINT_HASH, POD_TEMPLATE_HASH] {
            metadata["labels"][label] = Value::Null;
        }
        // Nobody applies a member, and tracking who owns its fields is much of what this write would cost.
        metadata["managedFields"] = json!([{}]);
        let earlier = &member.data["spec"]["podTemplate"]["metadata"];
        let pod = patch::between(earlier, &merged.metadata).unwrap_or_else(|| json!({}));
        let patch = json!({"metadata": metadata, "spec": {"podTemplate": {"metadata": pod}}});
        match self.sandboxes.change(member, patch).await {
            Err(error) if error.is::<Overtaken>() => {
                let message = format!("Sandbox {} changed while it was being adopted", member.name_any());
                Err(error.context(Unmet::new("AdoptionConflict", message)))
            }
            outcome => outcome.map(drop),
        }
    }

    async fn start_cold(
        &self,
        claim: &DynamicObject,
        mut metadata: Value,
        mut spec: Value,
        merged: Merged,
    ) -> Result<()> {
        metadata["labels"][LAUNCH_TYPE] = "cold".into();
        spec["podTemplate"]["metadata"] = merged.metadata;
        // As a patch of nothing, it loses its nulls.
        let manifest = json!({"metadata": patch::between(&Value::Null, &metadata), "spec": spec});
        let key = Key::of(claim);
        if self.sandboxes.create(&key, manifest).await?.is_none() {
            let other = self.sandboxes.read(&key).await?.ok_or(Overtaken)?;
            ensure!(!controls(claim, &other), Overtaken);
            bail!(in_the_way(&self.sandboxes, &other));
        }
        Ok(())
    }
}

/// What a claim's Sandbox has, and as nulls what it must not have.
fn metadata(claim: &DynamicObject, template: &DynamicObject, merged: &Merged) -> Value {
    let mut metadata = blueprint::origin(template);
    metadata["ownerReferences"] = CLAIM.owning(claim);
    metadata["labels"][CLAIM_UID] = claim.uid().into();
    metadata["labels"][CREATED_BY] = claim.labels().get(CREATED_BY).cloned().into();
    metadata["annotations"][ADDED] = merged.added.clone().into();
    metadata
}
