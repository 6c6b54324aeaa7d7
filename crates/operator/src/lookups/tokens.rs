//! TokenReview, for members that join as a service account and for callers that are one.

use async_trait::async_trait;
use hibernal_api::cluster::{PodAccount, TOKEN_AUDIENCE, TokenReviewer};
use k8s_openapi::api::authentication::v1::UserInfo;
use tokio::sync::Semaphore;
use tonic::Status;

use super::{Lookups, unanswered};
use crate::machinery::access;

/// Agent Substrate's, for callers. A member's token is for another, so neither passes for the other.
const API_AUDIENCE: &str = "api.ate-system.svc";
/// Strangers can show made-up tokens, and must not make us flood the API server.
const MOST_REVIEWS: usize = 8;
/// Apart, so that a flood of one kind does not hold up the other.
static FOR_MEMBERS: Semaphore = Semaphore::const_new(MOST_REVIEWS);
static FOR_CALLERS: Semaphore = Semaphore::const_new(MOST_REVIEWS);

#[async_trait]
impl TokenReviewer for Lookups {
    async fn review(&self, token: &str) -> Result<PodAccount, Status> {
        let _turn = FOR_MEMBERS.acquire().await;
        account(self.bearer_of(token, TOKEN_AUDIENCE).await?).map_err(refused)
    }
}

impl Lookups {
    /// The user id of whoever calls the API with this token.
    pub async fn caller(self, token: String) -> Result<String, Status> {
        let _turn = FOR_CALLERS.acquire().await;
        let name = self.bearer_of(&token, API_AUDIENCE).await?.username;
        name.filter(|name| name.starts_with("system:serviceaccount:")).ok_or_else(|| refused("is a user's"))
    }

    async fn bearer_of(&self, token: &str, audience: &str) -> Result<UserInfo, Status> {
        if token.is_empty() {
            return Err(refused("is empty"));
        }
        let user = access::bearer_of(&self.client, token, Some(audience)).await;
        let user = user.map_err(|error| unanswered("review a token", &error))?;
        let user = user.and_then(|user| serde_json::from_value(user).ok());
        user.ok_or_else(|| refused(&format!("is not valid, or not for the audience {audience:?}")))
    }
}

fn refused(why: &str) -> Status {
    Status::unauthenticated(format!("the service account's token {why}"))
}

fn account(user: UserInfo) -> Result<PodAccount, &'static str> {
    let name = user.username.as_deref().and_then(|name| name.strip_prefix("system:serviceaccount:"));
    let (namespace, account) = name.and_then(|name| name.split_once(':')).ok_or("is a user's")?;
    let extra = user.extra.unwrap_or_default();
    let of_pod = |fact: &str| {
        let values = extra.get(&format!("authentication.kubernetes.io/pod-{fact}"));
        values.and_then(|values| values.first().cloned()).ok_or("is not bound to a Pod")
    };
    Ok(PodAccount {
        namespace: namespace.into(),
        account: account.into(),
        pod: of_pod("name")?,
        pod_uid: of_pod("uid")?,
    })
}
