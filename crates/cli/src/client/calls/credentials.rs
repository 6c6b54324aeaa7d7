//! The calls on secrets, tokens and signing keys.

use anyhow::{Context, Result};
use hibernal_api::ate::ObjectRef;
use hibernal_api::hibernal::{self, KeyPool, Secret, SigningKey, Token};

use super::{all_pages, cannot, metadata, retry_aborted};
use crate::client::Connection;

impl Connection {
    pub async fn create_secret(&self, name: &ObjectRef, grants: Vec<String>, value: &[u8]) -> Result<Secret> {
        let secret = Some(Secret { metadata: metadata(name), granted_atespaces: grants });
        let request = hibernal::CreateSecretRequest { secret, value: value.into() };
        let reply = self.hibernal().create_secret(request).await;
        Ok(reply.with_context(|| cannot("create secret", name))?.into_inner())
    }

    pub async fn secret(&self, name: &ObjectRef) -> Result<Secret> {
        let reply =
            self.hibernal().get_secret(hibernal::GetSecretRequest { secret: Some(name.clone()) }).await;
        Ok(reply.with_context(|| cannot("get secret", name))?.into_inner())
    }

    pub async fn secrets(&self, atespace: &str) -> Result<Vec<Secret>> {
        all_pages("secrets", async |options| {
            let request = hibernal::ListSecretsRequest { atespace: atespace.into(), options };
            let page = self.hibernal().list_secrets(request).await?.into_inner();
            Ok((page.secrets, page.next_page_token))
        })
        .await
    }

    /// No `grants` and an empty `value` each keep what is there.
    pub async fn update_secret(
        &self,
        name: &ObjectRef,
        grants: Option<Vec<String>>,
        value: &[u8],
    ) -> Result<Secret> {
        retry_aborted(async || {
            let mut secret = self.secret(name).await?;
            secret.granted_atespaces = grants.clone().unwrap_or(secret.granted_atespaces);
            let request = hibernal::UpdateSecretRequest { secret: Some(secret), value: value.into() };
            let reply = self.hibernal().update_secret(request).await;
            Ok(reply.with_context(|| cannot("update secret", name))?.into_inner())
        })
        .await
    }

    pub async fn delete_secret(&self, name: &ObjectRef) -> Result<Secret> {
        let request = hibernal::DeleteSecretRequest { secret: Some(name.clone()), options: None };
        let reply = self.hibernal().delete_secret(request).await;
        Ok(reply.with_context(|| cannot("delete secret", name))?.into_inner())
    }

    pub async fn sign_in(&self) -> Result<hibernal::SignInResponse> {
        let reply = self.hibernal().sign_in(hibernal::SignInRequest {}).await;
        Ok(reply.context("cannot sign in")?.into_inner())
    }

    pub async fn create_token(
        &self,
        user: String,
        description: String,
        lifetime: Option<prost_types::Duration>,
    ) -> Result<hibernal::CreateTokenResponse> {
        let reply =
            self.hibernal().create_token(hibernal::CreateTokenRequest { user, description, lifetime }).await;
        Ok(reply.context("cannot create a token")?.into_inner())
    }

    pub async fn tokens(&self) -> Result<Vec<Token>> {
        all_pages("tokens", async |options| {
            let page =
                self.hibernal().list_tokens(hibernal::ListTokensRequest { options }).await?.into_inner();
            Ok((page.tokens, page.next_page_token))
        })
        .await
    }

    pub async fn delete_token(&self, name: &str) -> Result<Token> {
        let token = Some(ObjectRef { atespace: String::new(), name: name.into() });
        let reply = self.hibernal().delete_token(hibernal::DeleteTokenRequest { token }).await;
        Ok(reply.with_context(|| format!("cannot delete token {name}"))?.into_inner())
    }

    pub async fn create_link(
        &self,
        actor: &ObjectRef,
        port: u16,
        lifetime: Option<prost_types::Duration>,
        path: String,
    ) -> Result<hibernal::CreateActorLinkResponse> {
        let request = hibernal::CreateActorLinkRequest {
            actor: Some(actor.clone()),
            port: port.into(),
            lifetime,
            path,
        };
        let reply = self.hibernal().create_actor_link(request).await;
        Ok(reply.with_context(|| cannot("create a link to actor", actor))?.into_inner())
    }

    pub async fn signing_keys(&self, pool: KeyPool) -> Result<Vec<SigningKey>> {
        let reply =
            self.hibernal().list_signing_keys(hibernal::ListSigningKeysRequest { pool: pool.into() }).await;
        Ok(reply.context("cannot list signing keys")?.into_inner().keys)
    }

    pub async fn add_signing_key(&self, pool: KeyPool, algorithm: String, id: String) -> Result<SigningKey> {
        let request = hibernal::AddSigningKeyRequest { pool: pool.into(), algorithm, id };
        Ok(self.hibernal().add_signing_key(request).await.context("cannot add a signing key")?.into_inner())
    }

    pub async fn activate_signing_key(&self, pool: KeyPool, id: &str) -> Result<SigningKey> {
        let request = hibernal::ActivateSigningKeyRequest { pool: pool.into(), id: id.into() };
        let reply = self.hibernal().activate_signing_key(request).await;
        Ok(reply.with_context(|| format!("cannot activate signing key {id}"))?.into_inner())
    }

    pub async fn remove_signing_key(&self, pool: KeyPool, id: &str) -> Result<SigningKey> {
        let request = hibernal::RemoveSigningKeyRequest { pool: pool.into(), id: id.into() };
        let reply = self.hibernal().remove_signing_key(request).await;
        Ok(reply.with_context(|| format!("cannot delete signing key {id}"))?.into_inner())
    }
}
