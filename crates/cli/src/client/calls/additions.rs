//! The calls that Agent Substrate does not have.

use anyhow::{Context, Result};
use hibernal_api::ate::{Actor, DurabilityMode, ObjectRef, Tier};
use hibernal_api::hibernal;

use super::{cannot, retry_aborted};
use crate::client::Connection;

impl Connection {
    pub async fn checkpoint(&self, actor: &ObjectRef, mode: DurabilityMode) -> Result<Actor> {
        let request = hibernal::CheckpointActorRequest { actor: Some(actor.clone()), mode: mode.into() };
        let reply =
            retry_aborted(async || Ok(self.hibernal().checkpoint_actor(request.clone()).await?)).await;
        Ok(reply.with_context(|| cannot("checkpoint actor", actor))?.into_inner())
    }

    pub async fn roll_back(&self, actor: &ObjectRef, generation: i32) -> Result<Actor> {
        let request = hibernal::RollBackActorRequest { actor: Some(actor.clone()), generation };
        let reply = retry_aborted(async || Ok(self.hibernal().roll_back_actor(request.clone()).await?)).await;
        Ok(reply.with_context(|| cannot("roll back actor", actor))?.into_inner())
    }

    pub async fn fork(&self, actor: &ObjectRef, clones: Vec<hibernal::Clone>) -> Result<Vec<Actor>> {
        let request = hibernal::ForkActorRequest { actor: Some(actor.clone()), names: Vec::new(), clones };
        let reply = retry_aborted(async || Ok(self.hibernal().fork_actor(request.clone()).await?)).await;
        Ok(reply.with_context(|| cannot("fork actor", actor))?.into_inner().actors)
    }

    pub async fn demote(&self, actor: &ObjectRef, tier: Tier) -> Result<Actor> {
        let request = hibernal::DemoteActorRequest { actor: Some(actor.clone()), tier: tier.into() };
        let reply = retry_aborted(async || Ok(self.hibernal().demote_actor(request.clone()).await?)).await;
        let action = if tier == Tier::Frozen { "freeze actor" } else { "evict actor" };
        Ok(reply.with_context(|| cannot(action, actor))?.into_inner())
    }

    pub async fn hold(
        &self,
        actor: &ObjectRef,
        name: &str,
        duration: prost_types::Duration,
    ) -> Result<Actor> {
        let request = hibernal::HoldActorRequest {
            actor: Some(actor.clone()),
            name: name.into(),
            duration: Some(duration),
        };
        let reply = retry_aborted(async || Ok(self.hibernal().hold_actor(request.clone()).await?)).await;
        Ok(reply.with_context(|| cannot("hold actor", actor))?.into_inner())
    }

    pub async fn preview_template_change(
        &self,
        actor: &ObjectRef,
        template: &ObjectRef,
    ) -> Result<hibernal::PreviewTemplateChangeResponse> {
        let (named, actor_template) = (Some(actor.clone()), Some(template.clone()));
        let request = hibernal::PreviewTemplateChangeRequest { actor: named, actor_template };
        let reply = self.hibernal().preview_template_change(request).await;
        Ok(reply.with_context(|| cannot("change the template of actor", actor))?.into_inner())
    }

    pub async fn rotate_key(&self) -> Result<hibernal::RotateSnapshotKeyResponse> {
        let reply = self.hibernal().rotate_snapshot_key(hibernal::RotateSnapshotKeyRequest {}).await;
        Ok(reply.context("cannot rotate the snapshot key")?.into_inner())
    }

    /// All the replies as one.
    pub async fn check_storage(&self) -> Result<hibernal::CheckStorageResponse> {
        let gather = async {
            let mut replies =
                self.hibernal().check_storage(hibernal::CheckStorageRequest {}).await?.into_inner();
            let mut all = hibernal::CheckStorageResponse::default();
            while let Some(reply) = replies.message().await? {
                all.checked += reply.checked;
                all.damage.extend(reply.damage);
            }
            Ok::<_, tonic::Status>(all)
        };
        gather.await.context("cannot finish the check")
    }

    pub async fn runtimes(&self) -> Result<hibernal::ListRuntimesResponse> {
        let reply = self.hibernal().list_runtimes(hibernal::ListRuntimesRequest {}).await;
        Ok(reply.context("cannot list runtimes")?.into_inner())
    }

    pub async fn retire_runtime(&self, name: &str) -> Result<hibernal::Runtime> {
        let reply =
            self.hibernal().retire_runtime(hibernal::RetireRuntimeRequest { name: name.into() }).await;
        Ok(reply.with_context(|| format!("cannot delete runtime {name}"))?.into_inner())
    }
}
