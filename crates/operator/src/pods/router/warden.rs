//! A request needs a token whose user Kubernetes lets `create` the Sandbox's `proxy` subresource.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use hibernal_api::access::{Admission, Proof, Warden};
use hibernal_api::cached::{Cached, Epoch};
use hibernal_api::names::ActorKey;
use kube::Client;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tonic::Status;

use crate::Operator;
use crate::lookups::unanswered;
use crate::machinery::access::{allows, bearer_of};
use crate::pods::resources::{GROUP, text};

/// A token for it is of no use at the API server, so it is the one to send in the clear.
const AUDIENCE: &str = "sandbox-router";
/// How long a right that has been withdrawn still holds.
const REMEMBERED: Duration = Duration::from_secs(10);
const MOST_REMEMBERED: usize = 1 << 14;
/// Strangers can show made-up tokens, and must not make us flood the API server.
const MOST_REVIEWS: usize = 8;

pub struct SandboxWarden {
    client: Client,
    users: Cached<String, Value>,
    rights: Cached<(String, ActorKey), ()>,
    reviews: Semaphore,
}

#[async_trait]
impl Warden for SandboxWarden {
    async fn admit(&self, proof: Proof<'_>, target: Option<(&ActorKey, u16)>) -> Result<Admission, Status> {
        let Proof::Bearer(token) = proof else {
            return Err(Status::unauthenticated("send a Kubernetes token as `Authorization: Bearer TOKEN`"));
        };
        let token = String::from_utf8_lossy(token).into_owned();
        let (user, mut validity) = self
            .users
            .get_or(&token, async || {
                let validity = Epoch::default().validity(REMEMBERED);
                let user = self.user(&token).await.map_err(|error| unanswered("review a token", &error))?;
                let unknown = || {
                    Status::unauthenticated(format!(
                        "the token is not valid for {AUDIENCE} or the API server"
                    ))
                };
                Ok::<_, Status>((user.ok_or_else(unknown)?, validity))
            })
            .await?;
        if let Some((sandbox, _)) = target {
            let check = async || self.check(&user, sandbox).await.map(|()| ((), validity));
            ((), validity) = self.rights.get_or(&(token, sandbox.clone()), check).await?;
        }
        Ok(Admission { validity, link_expiry: None, is_public: false })
    }
}

impl SandboxWarden {
    pub fn new(operator: &Operator) -> Self {
        Self {
            client: operator.client.clone(),
            users: Cached::new(MOST_REMEMBERED),
            rights: Cached::new(MOST_REMEMBERED),
            reviews: Semaphore::new(MOST_REVIEWS),
        }
    }

    async fn user(&self, token: &str) -> Result<Option<Value>> {
        let _turn = self.reviews.acquire().await;
        match bearer_of(&self.client, token, Some(AUDIENCE)).await? {
            None => bearer_of(&self.client, token, None).await,
            user => Ok(user),
        }
    }

    async fn check(&self, user: &Value, sandbox: &ActorKey) -> Result<(), Status> {
        let wanted = json!({"resourceAttributes": {
            "verb": "create",
            "group": GROUP,
            "resource": "sandboxes",
            "subresource": "proxy",
            "namespace": sandbox.atespace.as_str(),
            "name": sandbox.name.as_str(),
        }});
        if allows(&self.client, user, wanted).await.map_err(|error| unanswered("review a right", &error))? {
            return Ok(());
        }
        let name = text(&user["username"]);
        Err(Status::permission_denied(format!("{name} may not create sandboxes/proxy for {sandbox}")))
    }
}
