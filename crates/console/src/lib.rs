//! The web console: static pages, and the public API as JSON, called with the signed-in user's token.
//!
//! It has a host of its own on the gateway, and answers every request for that host itself, so no other
//! front end can put an actor's bytes on its origin. It uses no cookies, since actors' hosts are of the
//! same site and may even lie under its own.
//!
//! Its futures stay on the thread that made them.

mod assets;
mod calls;
mod feeds;
mod keyring;
mod sessions;
mod terminal;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use hibernal_api::access::bearer;
use hibernal_api::client::{Channel, Result};
use hibernal_api::hosts::is_console;
use http::header::HOST;
use http::request::Parts;
use serde_json::json;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use crate::calls::Method;
use crate::feeds::Feeds;
use crate::sessions::{Caller, LINK_LIFETIME, Sessions};
use crate::wire::{Response, Upload, read};

const SWEEP_PERIOD: Duration = Duration::from_secs(15);

pub struct Config {
    pub scheme: &'static str,
    pub domain: String,
    /// The gateway's, unless it is its scheme's default.
    pub port: Option<u16>,
}

pub struct Console {
    domain: String,
    url: String,
    channel: Channel,
    sessions: Sessions,
    feeds: Feeds,
    runtime: Handle,
    stopping: CancellationToken,
}

impl Console {
    /// `channel` leads to the API, and adds no credential. Streams are read on the current runtime.
    pub fn start(Config { scheme, domain, port }: Config, channel: Channel) -> Arc<Self> {
        let stopping = CancellationToken::new();
        let console = Arc::new(Self {
            url: format!(
                "{scheme}://console.{domain}{}/",
                port.map(|port| format!(":{port}")).unwrap_or_default()
            ),
            domain,
            channel,
            sessions: Sessions::new(stopping.clone()),
            feeds: Feeds::new(),
            runtime: Handle::current(),
            stopping: stopping.clone(),
        });
        tokio::spawn(stopping.run_until_cancelled_owned(console.clone().sweep()));
        console
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Ends its terminals, for which the gateway would otherwise wait.
    pub fn stop(&self) {
        self.stopping.cancel();
    }

    pub fn claims(&self, head: &Parts) -> bool {
        let host = head.uri.host().or_else(|| head.headers.get(HOST)?.to_str().ok());
        host.is_some_and(|host| is_console(host, Some(&self.domain)))
    }

    /// `welcome` is called once the request's credential has passed.
    pub async fn answer(&self, head: &Parts, body: Upload<'_>, welcome: &dyn Fn()) -> Response {
        let path = head.uri.path();
        let answer = match (head.method.as_str(), path.strip_prefix("/api/")) {
            ("GET" | "HEAD", None) => assets::find(path).ok_or_else(no_such_path),
            ("POST", Some(route)) => {
                self.route(route, bearer(&head.headers).unwrap_or_default(), body, welcome).await
            }
            _ => Err(no_such_path()),
        };
        answer.unwrap_or_else(wire::refusal)
    }

    async fn route(
        &self,
        route: &str,
        bearer: &str,
        body: Upload<'_>,
        welcome: &dyn Fn(),
    ) -> Result<Response> {
        let sessions = &self.sessions;
        let begin = |caller: Caller| json!({"user": caller.user.clone(), "session": sessions.begin(caller)});
        let reply = match route {
            "link" => {
                let code = sessions.invite(Caller::of(&self.channel, bearer).await?);
                // A fragment reaches no server's log.
                json!({"link": format!("{}#code={code}", self.url), "seconds": LINK_LIFETIME.as_secs()})
            }
            "redeem" => begin(sessions.redeem(bearer)?),
            "sign-in" => begin(Caller::of(&self.channel, bearer).await?),
            _ => return self.within_session(route, bearer, body, welcome).await,
        };
        Ok(wire::json(reply))
    }

    async fn within_session(
        &self,
        route: &str,
        key: &str,
        body: Upload<'_>,
        welcome: &dyn Fn(),
    ) -> Result<Response> {
        let session = self.sessions.find(key)?;
        welcome();
        let channel = &session.caller.channel;
        match route.split_once('/').unwrap_or((route, "")) {
            ("call", name) => return Method::named(name, false)?.call(channel, read(body).await?).await,
            ("each", name @ "GetActor") => {
                return Method::named(name, false)?.call_each(channel, read(body).await?).await;
            }
            ("follow", name) => {
                let feed = self.feeds.open(&self.runtime, &session, name, read(body).await?).await?;
                return Ok(wire::json(json!({"feed": feed})));
            }
            ("fetch", feed) => return self.feeds.fetch(&session, feed).await,
            ("unfollow", feed) => self.feeds.close(feed),
            ("terminal", "") => return session.terminals.open(&self.runtime, &session, read(body).await?),
            ("terminal", tag) => session.terminals.input(tag, read(body).await?).await?,
            ("sign-out", "") => self.sessions.end(key),
            _ => return Err(no_such_path()),
        }
        Ok(wire::json(json!({})))
    }

    async fn sweep(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SWEEP_PERIOD).await;
            self.sessions.drop_expired();
            self.feeds.drop_expired();
        }
    }
}

fn no_such_path() -> Status {
    Status::not_found("the console has no such path")
}
