//! Who is signed in. A browser holds a session's key; the token stays here, in memory.

use std::sync::Arc;
use std::time::Duration;

use hibernal_api::client::{Channel, Result, with_bearer};
use hibernal_api::hibernal::SignInRequest;
use hibernal_api::hibernal::hibernal_client::HibernalClient;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::keyring::Keyring;
use crate::terminal::Terminals;

pub const SESSION_LIFETIME: Duration = Duration::from_secs(12 * 60 * 60);
pub const LINK_LIFETIME: Duration = Duration::from_secs(120);
const MOST_PER_USER: usize = 32;

/// Somebody whose token the API has accepted. It checks that again at each call.
#[derive(Clone)]
pub struct Caller {
    pub user: String,
    pub channel: Channel,
}

pub struct Session {
    pub caller: Caller,
    pub terminals: Terminals,
    pub ended: CancellationToken,
}

pub struct Sessions {
    links: Keyring<Caller>,
    open: Keyring<Arc<Session>>,
    stopping: CancellationToken,
}

impl Caller {
    pub async fn of(channel: &Channel, token: &str) -> Result<Self> {
        let channel = with_bearer(channel, token.as_bytes())?;
        let user = HibernalClient::new(channel.clone()).sign_in(SignInRequest {}).await?.into_inner().user;
        Ok(Self { user, channel })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.ended.cancel();
    }
}

impl Sessions {
    pub fn new(stopping: CancellationToken) -> Self {
        let links = Keyring::new(LINK_LIFETIME, MOST_PER_USER);
        Self { links, open: Keyring::new(SESSION_LIFETIME, MOST_PER_USER), stopping }
    }

    /// A code that `redeem` takes once.
    pub fn invite(&self, caller: Caller) -> String {
        self.links.add(&caller.user.clone(), caller)
    }

    pub fn redeem(&self, code: &str) -> Result<Caller> {
        let spent = "this link has expired or has been used; run `hibernal console` for another";
        self.links.take(code).ok_or_else(|| Status::unauthenticated(spent))
    }

    pub fn begin(&self, caller: Caller) -> String {
        let (user, ended) = (caller.user.clone(), self.stopping.child_token());
        self.open.add(&user, Arc::new(Session { caller, terminals: Terminals::default(), ended }))
    }

    pub fn find(&self, key: &str) -> Result<Arc<Session>> {
        self.open.get(key).ok_or_else(|| Status::unauthenticated("the session has ended; sign in again"))
    }

    pub fn end(&self, key: &str) {
        if let Some(session) = self.open.take(key) {
            session.ended.cancel();
        }
    }

    pub fn drop_expired(&self) {
        self.links.drop_expired();
        self.open.drop_expired();
    }
}
