//! Keeping a pool at its size.

use anyhow::Result;
use futures::future::join_all;
use kube::api::{DeleteParams, DynamicObject};
use serde_json::json;

use super::children::children_of;
use super::members::{self, Freshness};
use super::reporting::{CREATE_PENDING, fault_in, state};
use super::resources::{POOL_HASH, name_hash};
use super::{Leader, blueprint};
use crate::machinery::cache::{Key, Object, Overtaken};
use crate::machinery::conditions::is_true;
use crate::machinery::objects::is_deleting;

/// Each of these wakes the pool for the next pass.
const WRITES_PER_PASS: usize = 16;

impl Leader<'_> {
    pub(super) async fn keep_pool(&self, pool: Object) -> Result<()> {
        if is_deleting(&pool) {
            return Ok(());
        }
        self.yield_to_claims().await;
        let outcome = self.resize(&pool).await;
        let members = self.members(&pool);
        if let Some(wait) =
            members.iter().filter_map(|it| members::time_left(it)).filter(|it| !it.is_zero()).min()
        {
            self.queues.pools.add_after(Key::of(&pool), wait);
        }
        let fault = fault_in(&outcome)?.or_else(|| members.iter().find_map(|it| members::obstacle(it)));
        // Every new template lacks its policy for a moment.
        let fault = fault.filter(|it| it.reason != CREATE_PENDING);
        let progress = match &fault {
            Some(it) => ["False", it.reason, &it.message],
            None => ["True", "WarmPoolProgressing", "nothing is in its way"],
        };
        let status = json!({
            "conditions": [state(&pool, "Progressing", progress)],
            "replicas": members.len(),
            "readyReplicas": members.iter().filter(|it| is_true(it, "Ready")).count(),
            "selector": format!("{POOL_HASH}={}", name_hash(&pool)),
            "observedGeneration": pool.metadata.generation,
        });
        self.report(&self.pools, &pool, status).await?;
        outcome
    }

    pub(super) fn members(&self, pool: &DynamicObject) -> Vec<Object> {
        children_of(pool, &self.sandboxes).into_iter().filter(|it| !is_deleting(it)).collect()
    }

    /// A pool that has lost its template can still shrink.
    async fn resize(&self, pool: &DynamicObject) -> Result<()> {
        let replicas = pool.data["spec"]["replicas"].as_u64().unwrap_or_default() as usize;
        let template = self.template_of(pool).await;
        let freshness = template.as_ref().ok().map(|it| Freshness::new(pool, blueprint::version(it)));
        // A member that a claim adopts meanwhile has a new version, so it is not deleted.
        let unwanted = members::unwanted(&self.members(pool), replicas, freshness.as_ref());
        let deletions = unwanted
            .iter()
            .take(WRITES_PER_PASS)
            .map(|it| self.sandboxes.delete(it, DeleteParams::background()));
        join_all(deletions).await.into_iter().collect::<Result<()>>()?;

        let (manifest, unnamed) = (blueprint::member(pool, &*template?), Key::beside(pool, ""));
        let missing = replicas.saturating_sub(self.members(pool).len()).min(WRITES_PER_PASS);
        let creations = (0..missing).map(|_| self.sandboxes.create(&unnamed, manifest.clone()));
        join_all(creations).await.into_iter().try_for_each(|it| it?.map(drop).ok_or(Overtaken.into()))
    }
}
