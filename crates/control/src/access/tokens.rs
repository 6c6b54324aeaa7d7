//! Our own bearer tokens: `hib_NAME_SECRET`.

use std::time::{Duration, SystemTime};

use hibernal_api::access::Role;
use hibernal_api::ate::{ListOptions, ObjectRef};
use hibernal_api::hibernal::{CreateTokenRequest, CreateTokenResponse, ListTokensResponse, Token};
use hibernal_api::node::Secret;
use hibernal_store::{Scope, TokenRecord};
use tonic::Status;

use super::{Caller, unknown};
use crate::Control;
use crate::clones::named;
use crate::errors::{OnRecord, Result, missing};

pub const PREFIX: &str = "hib_";
const LONGEST_OWN: Duration = Duration::from_hours(30 * 24);
const MOST_PER_USER: usize = 1000;

impl Control {
    pub(super) async fn verify_token(&self, bearer: &str) -> Result<(Caller, Option<SystemTime>)> {
        let name = bearer.split('_').nth(1).unwrap_or_default();
        let found =
            self.find::<TokenRecord>(&ObjectRef { atespace: String::new(), name: name.into() }).await?;
        match found.filter(|record| blake3::hash(bearer.as_bytes()) == record.hash[..]) {
            Some(record) if record.expiry().is_none_or(|expiry| expiry > SystemTime::now()) => {
                Ok((Caller::Token(record.token.user.as_str().into()), record.expiry()))
            }
            _ => Err(unknown("is wrong, has expired or was revoked")),
        }
    }

    pub(crate) async fn create_token(
        &self,
        caller: &Caller,
        request: CreateTokenRequest,
    ) -> Result<CreateTokenResponse> {
        let CreateTokenRequest { user, description, lifetime } = request;
        let user = if user.is_empty() { caller.user().into() } else { user };
        let lifetime = Duration::try_from(lifetime.unwrap_or_default()).ok().filter(|it| !it.is_zero());
        // A token that could make another would outlive its own revocation.
        let is_own = user == caller.user() && !matches!(caller, Caller::Token(_));
        if !is_own || lifetime.is_none_or(|lifetime| lifetime > LONGEST_OWN) {
            self.require(caller.user(), Role::Owner, "").await.map_err(|_| {
                Status::permission_denied(
                    "only a global owner may make a token for another user, for over 30 days, or with one of our tokens",
                )
            })?;
        }
        if user.is_empty() {
            return Err(Status::invalid_argument(
                "user: is required, since the installation's token has none",
            ));
        }
        let held = self
            .store
            .list::<TokenRecord>(Scope::User(&user), &ObjectRef::default(), MOST_PER_USER - 1)
            .await;
        if held.or_internal()?.has_more {
            return Err(Status::resource_exhausted(format!(
                "a user can have {MOST_PER_USER} tokens; delete some"
            )));
        }
        let name = ObjectRef { atespace: String::new(), name: hex::encode(&Secret::random().0[..8]) };
        let bearer = format!("{PREFIX}{}_{}", name.name, hex::encode(Secret::random().0));
        let expire_time = lifetime.map(|lifetime| (SystemTime::now() + lifetime).into());
        let token = Token { metadata: Some(named(&name)), user, description, expire_time };
        let record = self
            .create(TokenRecord { token, hash: blake3::hash(bearer.as_bytes()).as_bytes().into() })
            .await?;
        Ok(CreateTokenResponse { token: Some(record.token), bearer })
    }

    pub(crate) async fn list_tokens(
        &self,
        caller: &Caller,
        options: Option<ListOptions>,
    ) -> Result<ListTokensResponse> {
        let scope = if self.is_global_owner(caller).await? { Scope::All } else { Scope::User(caller.user()) };
        let (records, next_page_token) = self.page::<TokenRecord>(scope, options).await?;
        Ok(ListTokensResponse {
            tokens: records.into_iter().map(|record| record.token).collect(),
            next_page_token,
        })
    }

    pub(crate) async fn delete_token(&self, caller: &Caller, name: &ObjectRef) -> Result<Token> {
        let record: TokenRecord = self.addressed(name).await?;
        if record.token.user != caller.user() && !self.is_global_owner(caller).await? {
            return Err(Status::not_found(missing::<TokenRecord>(name)));
        }
        self.delete(&record).await?;
        self.access.epoch.end();
        Ok(record.token)
    }

    pub(crate) async fn forget_expired_tokens(&self) -> Result<()> {
        for record in self.store.expired_tokens(SystemTime::now()).await.or_internal()? {
            self.delete(&record).await?;
        }
        Ok(())
    }

    async fn is_global_owner(&self, caller: &Caller) -> Result<bool> {
        Ok(self.role(caller.user(), "").await? == Some(Role::Owner))
    }
}
