//! What the leading agent does for all: retention, deleting stored data, and checking what administrators wrote.

use std::time::Duration;

use anyhow::Result;
use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject};
use serde_json::json;

use super::reporting::Finding;
use super::resources::{
    FINALIZER, OWNER, Origin, SNAPSHOT, group_of, is_usable, namespace_of, newest_first, policy_of,
};
use super::taking::{ABANDONED, FAILED, STORED};
use super::{Agent, policy};
use crate::machinery::cache::{Cache, Key, Object, Overtaken};
use crate::machinery::conditions::condition_of;
use crate::machinery::objects::is_deleting;
use crate::pods::resources::{age, time, time_until};

const INVALID: &str = "InvalidConfiguration";
const UNREACHABLE: &str = "StorageUnreachable";
const INCOMPLETE: &str = "not all of its data is in storage";

/// That of its condition, which a snapshot lacks while it is being uploaded.
pub fn reason(snapshot: &DynamicObject) -> Option<&str> {
    condition_of(snapshot, "Ready")["reason"].as_str()
}

impl Agent {
    pub(super) async fn keep_snapshot(&self, snapshot: Object) -> Result<()> {
        let may_become_whole = reason(&snapshot) == Some(FAILED) && !is_deleting(&snapshot);
        if may_become_whole || matches!(reason(&snapshot), None | Some(UNREACHABLE)) {
            self.settle(&snapshot).await
        } else if !self.leads.get() {
            Ok(())
        } else if is_deleting(&snapshot) {
            if let Err(error) = self.store.remove(&snapshot).await {
                self.state(&snapshot, Finding::fault("DeletionFailed", &error)).await?;
                return Err(error);
            }
            let snapshots = SNAPSHOT.within(&self.client, namespace_of(&snapshot));
            anyhow::ensure!(snapshots.set_finalizer(&snapshot, FINALIZER, false).await?, Overtaken);
            Ok(())
        } else {
            self.retain(&snapshot).await
        }
    }

    /// Its upload failed or was cut short, or it has been put back from a backup. Storage tells whether it is
    /// whole. One that is not is kept, since the bucket may still be coming back too.
    async fn settle(&self, snapshot: &Object) -> Result<()> {
        let is_over = match Origin::of(snapshot) {
            Ok(it) if it.node == self.settings.node => {
                !self.unfinished.borrow().contains(&snapshot.name_any())
            }
            Ok(_) => self.leads.get() && age(snapshot) > ABANDONED,
            Err(error) if self.leads.get() => {
                return self.state(snapshot, Finding::fault(INVALID, error)).await;
            }
            Err(_) => false,
        };
        // Until then its data is not deleted: an upload could land afterwards.
        if !is_over {
            return Ok(());
        }
        let is_whole = if is_deleting(snapshot) { Ok(false) } else { self.store.has_whole(snapshot).await };
        let finding = match &is_whole {
            Ok(true) => Finding::met(STORED, ""),
            Ok(false) => Finding::fault(FAILED, INCOMPLETE),
            Err(error) => Finding::fault(UNREACHABLE, error),
        };
        self.state(snapshot, finding).await?;
        // An error has it tried again.
        anyhow::ensure!(is_whole? || is_deleting(snapshot), INCOMPLETE);
        Ok(())
    }

    pub(super) async fn state(&self, snapshot: &Object, finding: Finding) -> Result<()> {
        self.report(&self.snapshots.cache, snapshot, "Ready", finding, json!({})).await.map(drop)
    }

    async fn retain(&self, snapshot: &Object) -> Result<()> {
        let Some(policy) = self.policies.cache.get(&Key::beside(snapshot, policy_of(snapshot))) else {
            return Ok(());
        };
        let mut group = self.snapshots.cache.group(&Key::beside(snapshot, group_of(snapshot)));
        group.retain(|it| is_usable(it) && policy_of(it) == policy_of(snapshot));
        if group_of(snapshot).is_empty() {
            // Such snapshots are their owners' alone, so a busy one must not push out another's.
            group.retain(|it| it.labels().get(OWNER) == snapshot.labels().get(OWNER));
        }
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

    pub(super) async fn discard(&self, snapshot: &Object) -> Result<()> {
        self.snapshots.cache.delete(snapshot, DeleteParams::default()).await
    }

    pub(super) async fn keep_policy(&self, policy: Object) -> Result<()> {
        let check = async { self.location_under(&policy).await.map(drop) };
        self.vet(&self.policies.cache, &policy, INVALID, check).await
    }

    pub(super) async fn keep_storage_config(&self, config: Object) -> Result<()> {
        let location = policy::location(&config);
        let reason = if location.is_ok() { UNREACHABLE } else { INVALID };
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
