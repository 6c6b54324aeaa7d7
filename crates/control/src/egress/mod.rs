//! What the egress gateway is told: each actor's rules, and the credentials that they name.

mod google;
mod providers;
mod secrets;

use std::time::Duration;

use async_trait::async_trait;
use hibernal_api::ate::{CredentialHeader, EgressPolicy, EgressRule, ObjectRef};
use hibernal_api::cached::{BRIEFLY, Epoch, Valid};
use hibernal_api::egress::{Authority, Certificate, CredentialUri, OWN_PROVIDER};
use hibernal_api::hibernal::KeyPool;
use hibernal_api::node::ActorId;
use hibernal_store::{ActorRecord, Record};
use tonic::Status;

pub use self::providers::Providers;
use crate::errors::Result;
use crate::{Api, Control};

/// Apart, so that a stream of new actors with policies does not have every credential fetched again.
#[derive(Default)]
pub struct Epochs {
    pub rules: Epoch,
    /// Ends with a change to a secret, a grant or a signing key.
    pub credentials: Epoch,
}

impl Control {
    pub(crate) async fn create_egress_policy(
        &self,
        actor: ObjectRef,
        policy: EgressPolicy,
    ) -> Result<EgressPolicy> {
        self.referenced::<ActorRecord>(&actor).await?;
        self.create_attached(actor, policy, &self.epochs.rules).await
    }
}

#[async_trait]
impl Authority for Api {
    async fn rules(&self, id: &ActorId) -> Result<Valid<Vec<EgressRule>>> {
        let (validity, name) = (self.0.epochs.rules.validity(BRIEFLY), id.key.to_ref());
        // In this order, a namesake's policy is never taken for the actor's.
        let own = self.0.find::<EgressPolicy>(&name).await?;
        let actor = self.0.find::<ActorRecord>(&name).await?.filter(|actor| actor.metadata().uid == id.uid);
        let actor = actor.ok_or_else(|| Status::not_found("the actor is gone"))?;
        if let Some(own) = own.filter(|_| !actor.is_golden) {
            return Ok((own.rules, validity));
        }
        let template = self.0.template(&actor.template_uid).await?.template;
        let golden = template.golden_egress_policy.filter(|_| actor.is_golden);
        Ok((golden.or(template.default_egress_policy).unwrap_or_default().rules, validity))
    }

    async fn credential(&self, actor: &ActorId, header: &CredentialHeader) -> Result<Valid<Vec<u8>>> {
        let validity = |longest| self.0.epochs.credentials.validity(longest);
        if let Some(source) = &header.actor_jwt {
            let validity = validity(Duration::from_secs(source.expiration_seconds.unsigned_abs()) * 2 / 3);
            let (jwt, expiry) = self.0.mint_jwt(actor, &source.audiences, source.expiration_seconds)?;
            return Ok((jwt.into(), validity.not_past(expiry)));
        }
        let uri: CredentialUri = header.credential_uri.parse().map_err(Status::invalid_argument)?;
        if uri.provider == OWN_PROVIDER {
            let validity = validity(BRIEFLY);
            return Ok((self.0.reveal_secret(&uri.path, actor.key.atespace.as_str()).await?, validity));
        }
        self.0
            .config
            .providers
            .fetch(&header.credential_uri, &uri, &actor.key, &self.0.epochs.credentials)
            .await
    }

    async fn actor_certificate(&self, actor: &ActorId) -> Result<Valid<Certificate>> {
        self.0.certify(KeyPool::ActorCa, &actor.key.spiffe_id())
    }

    async fn host_certificate(&self, host: &str) -> Result<Valid<Certificate>> {
        self.0.certify(KeyPool::EgressCa, host)
    }
}
