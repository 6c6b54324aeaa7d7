//! A request needs a token whose user Kubernetes lets `create` the Sandbox's `proxy` subresource.

use std::hash::Hash;
use std::time::Duration;

use async_trait::async_trait;
use hibernal_api::access::{Admission, Proof, Warden};
use hibernal_api::cached::{Cached, Epoch, Recent, Valid};
use hibernal_api::names::ActorKey;
use hibernal_api::weak_map::WeakMap;
use kube::Client;
use parking_lot::Mutex;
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
/// At once, for strangers and for known tokens each. Made-up ones flood neither the API server nor the others.
const MOST_REVIEWS: usize = 8;

pub struct SandboxWarden {
    client: Client,
    users: Verdicts<String, Value>,
    rights: Verdicts<(String, ActorKey), ()>,
    /// Tokens that have been valid.
    known: Mutex<Recent<String, ()>>,
    for_known: Semaphore,
    for_strangers: Semaphore,
}

/// Requests that come together share one review.
struct Verdicts<K, V> {
    cached: Cached<K, V>,
    turns: WeakMap<K, tokio::sync::Mutex<()>>,
}

impl<K: Clone + Hash + Eq, V: Clone> Verdicts<K, V> {
    fn new() -> Self {
        Self { cached: Cached::new(MOST_REMEMBERED), turns: WeakMap::default() }
    }

    async fn get_or(
        &self,
        key: K,
        review: impl Future<Output = Result<Valid<V>, Status>>,
    ) -> Result<Valid<V>, Status> {
        let turn = self.turns.get_or(key.clone(), Default::default);
        let _turn = turn.lock().await;
        self.cached.get_or(&key, || review).await
    }
}

#[async_trait]
impl Warden for SandboxWarden {
    async fn admit(&self, proof: Proof<'_>, target: Option<(&ActorKey, u16)>) -> Result<Admission, Status> {
        let Proof::Bearer(token) = proof else {
            return Err(Status::unauthenticated("send a Kubernetes token as `Authorization: Bearer TOKEN`"));
        };
        let token = String::from_utf8_lossy(token).into_owned();
        let (user, mut validity) = self.users.get_or(token.clone(), self.user(&token)).await?;
        if let Some((sandbox, _)) = target {
            let check = async { self.check(&user, sandbox).await.map(|()| ((), validity)) };
            ((), validity) = self.rights.get_or((token, sandbox.clone()), check).await?;
        }
        Ok(Admission { validity, link_expiry: None, is_public: false })
    }
}

impl SandboxWarden {
    pub fn new(operator: &Operator) -> Self {
        Self {
            client: operator.client.clone(),
            users: Verdicts::new(),
            rights: Verdicts::new(),
            known: Mutex::new(Recent::new(MOST_REMEMBERED)),
            for_known: Semaphore::new(MOST_REVIEWS),
            for_strangers: Semaphore::new(MOST_REVIEWS),
        }
    }

    async fn user(&self, token: &str) -> Result<Valid<Value>, Status> {
        let was_known = self.known.lock().get(&token.into()).is_some();
        let _turn = if was_known { &self.for_known } else { &self.for_strangers }.acquire().await;
        let validity = Epoch::default().validity(REMEMBERED);
        for audience in [Some(AUDIENCE), None] {
            let user = bearer_of(&self.client, token, audience).await;
            if let Some(user) = user.map_err(|error| unanswered("review a token", &error))? {
                self.known.lock().insert(token.into(), ());
                return Ok((user, validity));
            }
        }
        self.known.lock().remove(&token.into());
        Err(Status::unauthenticated(format!("the token is not valid for {AUDIENCE} or the API server")))
    }

    async fn check(&self, user: &Value, sandbox: &ActorKey) -> Result<(), Status> {
        let _turn = self.for_known.acquire().await;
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
