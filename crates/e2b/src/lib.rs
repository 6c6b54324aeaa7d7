//! The E2B API, as a translation to Hibernal's. It stores nothing: a sandbox is an actor with a label.
//!
//! REST calls are made with the caller's key. Traffic to a sandbox carries only that sandbox's token, and
//! once `door` has checked it, is served with the gateway's own rights.
//!
//! Its futures stay on the thread that made them, which must have a local runtime.

mod door;
mod envd;
mod network;
mod rest;
mod sandbox;
mod tokens;
mod wire;

use std::sync::Arc;

use hibernal_api::names::ActorKey;
use http::request::Parts;

pub use network::Egress;
pub use wire::{Response, Upload};

use crate::door::{Address, Door};
use crate::tokens::Tokens;
use hibernal_api::client::{Api, Channel};

pub struct Config {
    /// Sandboxes' tokens are derived from it.
    pub key: [u8; 32],
    /// Sandboxes' host names lie under it.
    pub domain: String,
    /// The gateway's, unless it is its scheme's default.
    pub port: Option<u16>,
    pub egress: Egress,
    /// Sandboxes' ports need no token, unless a sandbox asks that they do.
    pub public_ports: bool,
}

pub enum Outcome {
    Answer(Box<Response>),
    /// The request may go to this port, and no longer has E2B's headers.
    Forward(ActorKey, u16),
}

pub struct E2b {
    config: Config,
    channel: Channel,
    /// With the gateway's own rights.
    api: Api,
    tokens: Tokens,
    door: Door,
    orders: rest::Orders,
    users: envd::Users,
    watchers: Arc<envd::Watchers>,
}

impl E2b {
    /// `channel` leads to the API, and adds no credential. `own` adds the gateway's.
    pub fn new(config: Config, channel: Channel, own: Channel) -> Arc<Self> {
        Arc::new(Self {
            api: Api::over(own),
            tokens: Tokens::new(config.key),
            door: Door::default(),
            orders: rest::Orders::default(),
            users: envd::Users::default(),
            watchers: Arc::default(),
            config,
            channel,
        })
    }

    /// Tokens from another key stop counting.
    pub fn set_key(&self, key: [u8; 32]) {
        self.tokens.set_key(key);
    }

    /// `None` for a request that is not E2B's. `welcome` is called once its credential has passed.
    pub async fn handle(
        self: &Arc<Self>,
        head: &mut Parts,
        body: Upload<'_>,
        welcome: &dyn Fn(),
    ) -> Option<Outcome> {
        let response = match Address::of(head, &self.config.domain) {
            Some(address) => match self.admit(address, head).await {
                Ok((sandbox, envd::PORT)) => {
                    welcome();
                    envd::answer(self, sandbox, head, body).await
                }
                Ok((sandbox, port)) => return Some(Outcome::Forward(sandbox.key.clone(), port)),
                Err(refusal) => door::refuse(&refusal),
            },
            None => rest::answer(self, head.headers.get(rest::API_KEY)?, head, body, welcome).await,
        };
        Some(Outcome::Answer(response.into()))
    }
}
