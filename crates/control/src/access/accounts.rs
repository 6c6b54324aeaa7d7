//! Bearer tokens of Kubernetes service accounts, which the API server vouches for.

use std::time::{Duration, SystemTime};

use futures::future::BoxFuture;
use serde::Deserialize;
use tonic::Status;

use super::Caller;
use crate::errors::Result;

/// Gives a valid token's user.
type Review = dyn Fn(String) -> BoxFuture<'static, Result<String>> + Send + Sync;

pub struct ServiceAccounts {
    review: Box<Review>,
}

#[derive(Deserialize)]
struct Claims {
    sub: String,
    exp: u32,
}

impl ServiceAccounts {
    pub fn new(review: Box<Review>) -> Self {
        Self { review }
    }

    /// `refusal` stands for a token that does not claim to be one.
    pub(super) async fn verify(&self, jwt: &str, refusal: Status) -> Result<(Caller, Option<SystemTime>)> {
        let claims = jsonwebtoken::dangerous::insecure_decode::<Claims>(jwt).map(|it| it.claims);
        let claims = claims.ok().filter(|it| it.sub.starts_with("system:serviceaccount:")).ok_or(refusal)?;
        let user = (self.review)(jwt.into()).await?;
        Ok((Caller::Oidc(user.into()), Some(SystemTime::UNIX_EPOCH + Duration::from_secs(claims.exp.into()))))
    }
}
