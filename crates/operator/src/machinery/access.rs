//! Asking Kubernetes whose a token is, and what its RBAC lets them do.

use anyhow::Result;
use kube::Client;
use serde_json::{Value, json};

use super::objects::{Kind, items};

const TOKEN_REVIEW: Kind = Kind::new("authentication.k8s.io", "TokenReview", "tokenreviews");
const ACCESS_REVIEW: Kind = Kind::new("authorization.k8s.io", "SubjectAccessReview", "subjectaccessreviews");

/// The user, if the token is valid for `audience`, or with none for the API server itself.
pub async fn bearer_of(client: &Client, token: &str, audience: Option<&str>) -> Result<Option<Value>> {
    if token.is_empty() {
        return Ok(None);
    }
    let question = json!({"token": token, "audiences": audience.as_slice()});
    let mut verdict = review(client, TOKEN_REVIEW, question).await?;
    // An authenticator that knows nothing of audiences accepts a token for any, and lists none.
    let is_for_us = audience.is_none_or(|ours| items(&verdict["audiences"]).iter().any(|it| it == ours));
    Ok((verdict["authenticated"] == true && is_for_us).then(|| verdict["user"].take()))
}

/// `wanted` has `resourceAttributes` or `nonResourceAttributes`.
pub async fn allows(client: &Client, user: &Value, mut wanted: Value) -> Result<bool> {
    for (field, of_user) in [("user", "username"), ("uid", "uid"), ("groups", "groups"), ("extra", "extra")] {
        wanted[field] = user[of_user].clone();
    }
    Ok(review(client, ACCESS_REVIEW, wanted).await?["allowed"] == true)
}

async fn review(client: &Client, kind: Kind, question: Value) -> Result<Value> {
    let verdict = kind.all(client).create("", json!({"spec": question})).await?;
    Ok(verdict.map(|mut it| it.data["status"].take()).unwrap_or_default())
}
