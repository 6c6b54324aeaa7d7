//! What the leading agent does for all: retention, deleting stored data, and checking what administrators wrote.

use std::time::Duration;

use anyhow::Result;
use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject};
use serde_json::json;

use super::reporting::Finding;
use super::resources::{
    FINALIZER, Origin, SNAPSHOT, group_of, is_usable, namespace_of, newest_first, policy_of,
};
use super::taking::{ABANDONED, FAILED};
use super::{Agent, policy};
use crate::machinery::cache::{Cache, Key, Object, Overtaken};
use crate::machinery::conditions::condition_of;
use crate::machinery::objects::is_deleting;
use crate::pods::resources::{age, time, time_until};

const INVALID: &str = "InvalidConfiguration";

/// That of its condition, which a snapshot lacks while it is being uploaded.
pub fn reason(snapshot: &DynamicObject) -> Option<&str> {
    condition_of(snapshot, "Ready")["reason"].as_str()
}

impl Agent {
    pub(super) async fn keep_snapshot(&self, snapshot: Object) -> Result<()> {
        let cache = &self.snapshots.cache;
        let fault = async |reason, cause: &anyhow::Error| {
            self.report(cache, &snapshot, "Ready", Finding::fault(reason, cause), json!({})).await.map(drop)
        };
        if reason(&snapshot).is_none() {
            // Until it has one, its data is not deleted: an upload could land afterwards.
            let is_over = match Origin::of(&snapshot) {
                Ok(it) if it.node == self.settings.node => {
                    !self.unfinished.borrow().contains(&snapshot.name_any())
                }
                Ok(_) => self.leads.get() && age(&snapshot) > ABANDONED,
                Err(error) if self.leads.get() => return fault(INVALID, &error).await,
                Err(_) => false,
            };
            return if is_over {
                fault(FAILED, &anyhow::anyhow!("its upload did not finish")).await
            } else {
                Ok(())
            };
        }
        if !self.leads.get() {
            Ok(())
        } else if is_deleting(&snapshot) {
            if let Err(error) = self.store.remove(&snapshot).await {
                fault("DeletionFailed", &error).await?;
                return Err(error);
            }
            let snapshots = SNAPSHOT.within(&self.client, namespace_of(&snapshot));
            anyhow::ensure!(snapshots.set_finalizer(&snapshot, FINALIZER, false).await?, Overtaken);
            Ok(())
        } else if reason(&snapshot) == Some(FAILED) {
            self.discard(&snapshot).await
        } else {
            self.retain(&snapshot).await
        }
    }

    async fn retain(&self, snapshot: &Object) -> Result<()> {
        let Some(policy) = self.policies.cache.get(&Key::beside(snapshot, policy_of(snapshot))) else {
            return Ok(());
        };
        let mut group = self.snapshots.cache.group(&Key::beside(snapshot, group_of(snapshot)));
        group.retain(|it| is_usable(it) && policy_of(it) == policy_of(snapshot));
        group.sort_by(|one, other| newest_first(one, other));
        for surplus in group.iter().skip(policy::most_in_group(&policy).unwrap_or(usize::MAX)) {
            self.discard(surplus).await?;
        }
        // The policy's own condition tells of a timeout that cannot be read.
        let Ok(Some(timeout)) = policy::last_access_timeout(&policy) else { return Ok(()) };
        let created = snapshot.metadata.creation_timestamp.as_ref().map(|it| it.0);
        let used = time(&snapshot.data["status"]["lastAccessTime"]).or(created);
        match used.and_then(|it| it.checked_add(timeout).ok()).map(time_until) {
            Some(Duration::ZERO) => self.discard(snapshot).await?,
            Some(left) => self.snapshots.queue.add_after(Key::of(snapshot), left),
            None => {}
        }
        Ok(())
    }

    async fn discard(&self, snapshot: &Object) -> Result<()> {
        self.snapshots.cache.delete(snapshot, DeleteParams::default()).await
    }

    pub(super) async fn keep_policy(&self, policy: Object) -> Result<()> {
        let check = async { self.location_under(&policy).await.map(drop) };
        self.vet(&self.policies.cache, &policy, INVALID, check).await
    }

    pub(super) async fn keep_storage_config(&self, config: Object) -> Result<()> {
        let location = policy::location(&config);
        let reason = if location.is_ok() { "StorageUnreachable" } else { INVALID };
        self.vet(&self.storage_configs.cache, &config, reason, async { self.store.probe(&location?).await })
            .await
    }

    async fn vet(
        &self,
        cache: &Cache,
        object: &Object,
        reason: &'static str,
        check: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        if !self.leads.get() {
            return Ok(());
        }
        let outcome = check.await;
        let finding =
            outcome.as_ref().map_or_else(|it| Finding::fault(reason, it), |()| Finding::met("Ready", ""));
        self.report(cache, object, "Ready", finding, json!({})).await?;
        outcome
    }
}
