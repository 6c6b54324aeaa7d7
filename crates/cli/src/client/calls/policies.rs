//! The calls on egress and access policies. An access policy with no atespace is the global one.

use anyhow::{Context, Result};
use hibernal_api::ate::{self, AccessPolicy, EgressPolicy, ObjectRef};
use hibernal_api::names::{Label, ONLY_NAME};

use super::{cannot, global};
use crate::client::Connection;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Write {
    Create,
    Update,
}

impl Connection {
    /// The caller knows where the policy came from, so it adds the context.
    pub async fn write_egress_policy(
        &self,
        write: Write,
        actor: ObjectRef,
        policy: EgressPolicy,
    ) -> Result<EgressPolicy> {
        let (mut control, actor, egress_policy) = (self.control(), Some(actor), Some(policy));
        let reply = match write {
            Write::Create => {
                let request = ate::CreateActorEgressPolicyRequest { actor, egress_policy };
                control.create_actor_egress_policy(request).await
            }
            Write::Update => {
                let request = ate::UpdateActorEgressPolicyRequest { actor, egress_policy };
                control.update_actor_egress_policy(request).await
            }
        };
        Ok(reply?.into_inner())
    }

    pub async fn egress_policy(&self, actor: &ObjectRef) -> Result<EgressPolicy> {
        let request = ate::GetActorEgressPolicyRequest { actor: Some(actor.clone()), name: ONLY_NAME.into() };
        let reply = self.control().get_actor_egress_policy(request).await;
        Ok(reply.with_context(|| cannot("get the egress policy of actor", actor))?.into_inner())
    }

    pub async fn delete_egress_policy(
        &self,
        actor: &ObjectRef,
        options: ate::DeleteOptions,
    ) -> Result<EgressPolicy> {
        let request = ate::DeleteActorEgressPolicyRequest {
            actor: Some(actor.clone()),
            name: ONLY_NAME.into(),
            options: Some(options),
        };
        let reply = self.control().delete_actor_egress_policy(request).await;
        Ok(reply.with_context(|| cannot("delete the egress policy of actor", actor))?.into_inner())
    }

    /// The caller knows where the policy came from, so it adds the context.
    pub async fn write_access_policy(
        &self,
        write: Write,
        atespace: Option<&Label>,
        policy: AccessPolicy,
    ) -> Result<AccessPolicy> {
        let (mut control, access_policy) = (self.control(), Some(policy));
        let reply = match (write, atespace.map(global)) {
            (Write::Create, None) => {
                control
                    .create_global_access_policy(ate::CreateGlobalAccessPolicyRequest { access_policy })
                    .await
            }
            (Write::Update, None) => {
                control
                    .update_global_access_policy(ate::UpdateGlobalAccessPolicyRequest { access_policy })
                    .await
            }
            (Write::Create, atespace) => {
                let request = ate::CreateAtespaceAccessPolicyRequest { atespace, access_policy };
                control.create_atespace_access_policy(request).await
            }
            (Write::Update, atespace) => {
                let request = ate::UpdateAtespaceAccessPolicyRequest { atespace, access_policy };
                control.update_atespace_access_policy(request).await
            }
        };
        Ok(reply?.into_inner())
    }

    pub async fn access_policy(&self, atespace: Option<&Label>) -> Result<AccessPolicy> {
        let (mut control, name) = (self.control(), ONLY_NAME.into());
        let reply = match atespace.map(global) {
            None => control.get_global_access_policy(ate::GetGlobalAccessPolicyRequest { name }).await,
            atespace => {
                control
                    .get_atespace_access_policy(ate::GetAtespaceAccessPolicyRequest { atespace, name })
                    .await
            }
        };
        Ok(reply.context("cannot get the access policy")?.into_inner())
    }

    pub async fn delete_access_policy(
        &self,
        atespace: &Label,
        options: ate::DeleteOptions,
    ) -> Result<AccessPolicy> {
        let request = ate::DeleteAtespaceAccessPolicyRequest {
            atespace: Some(global(atespace)),
            name: ONLY_NAME.into(),
            options: Some(options),
        };
        let reply = self.control().delete_atespace_access_policy(request).await;
        Ok(reply.with_context(|| format!("cannot delete the access policy of {atespace}"))?.into_inner())
    }
}
