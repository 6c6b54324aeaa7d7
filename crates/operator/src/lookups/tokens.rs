//! TokenReview, for members that join as a service account.

use async_trait::async_trait;
use hibernal_api::cluster::{PodAccount, TOKEN_AUDIENCE, TokenReviewer};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::api::{Api, PostParams};
use tonic::Status;

use super::{Lookups, unanswered};

#[async_trait]
impl TokenReviewer for Lookups {
    async fn review(&self, token: &str) -> Result<PodAccount, Status> {
        let refused = |why| Status::unauthenticated(format!("the service account's token {why}"));
        if token.is_empty() {
            return Err(refused("is empty"));
        }
        let spec =
            TokenReviewSpec { audiences: Some(vec![TOKEN_AUDIENCE.into()]), token: Some(token.into()) };
        let review = TokenReview { spec, ..Default::default() };
        let review = Api::all(self.0.clone()).create(&PostParams::default(), &review).await;
        let review = review.map_err(|error| unanswered("review a token", &error))?;
        account(review.status.unwrap_or_default()).map_err(refused)
    }
}

fn account(verdict: TokenReviewStatus) -> Result<PodAccount, &'static str> {
    // An authenticator that knows nothing of audiences accepts a token for any, and lists none.
    let is_for_us = verdict.audiences.unwrap_or_default().iter().any(|it| it == TOKEN_AUDIENCE);
    let user = verdict.user.filter(|_| verdict.authenticated == Some(true) && is_for_us);
    let user = user.ok_or("is not valid, or not for the audience \"hibernal\"")?;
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
