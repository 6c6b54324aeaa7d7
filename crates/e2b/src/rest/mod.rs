//! The calls that take an API key.

mod create;
mod info;
mod lifecycle;
mod list;
mod page;
mod snapshots;

use std::sync::Arc;

use hibernal_api::hibernal::SignInRequest;
use http::HeaderValue;
use http::request::Parts;
use percent_encoding::percent_decode_str;
use tonic::Status;

pub use self::list::Orders;
use crate::E2b;
use crate::sandbox::{Id, Sandbox, missing};
use crate::wire::{self, Query, Response, Upload, header, parse};
use hibernal_api::client::{Api, Result};

pub const API_KEY: &str = "x-api-key";
const DEFAULT_ATESPACE: &str = "default";

/// Whoever holds the key.
struct Caller {
    e2b: Arc<E2b>,
    api: Api,
    atespace: String,
}

pub async fn answer(
    e2b: &Arc<E2b>,
    key: &HeaderValue,
    head: &Parts,
    body: Upload<'_>,
    welcome: &dyn Fn(),
) -> Response {
    let answer = async {
        let caller = Caller::sign_in(e2b, key).await?;
        welcome();
        let (head, body) = (head.clone(), wire::read_message(body).await?);
        // Most calls take several steps, and must not stop half way because their client has left.
        let call = tokio::task::spawn_local(async move { caller.route(&head, &body).await });
        call.await.map_err(|_| Status::internal("the call failed; see the server's log"))?
    };
    answer.await.unwrap_or_else(|status: Status| wire::error(wire::http_status(&status), &status))
}

impl Caller {
    async fn sign_in(e2b: &Arc<E2b>, key: &HeaderValue) -> Result<Self> {
        let api = Api::new(&e2b.channel, key.as_bytes())?;
        let own = api.hibernal().sign_in(SignInRequest {}).await?.into_inner().atespace;
        Ok(Self {
            e2b: e2b.clone(),
            api,
            atespace: if own.is_empty() { DEFAULT_ATESPACE.into() } else { own },
        })
    }

    async fn route(&self, head: &Parts, body: &[u8]) -> Result<Response> {
        let (path, query) = (head.uri.path(), Query::of(head));
        let segments: Vec<_> = path.strip_prefix("/v2").unwrap_or(path).split('/').skip(1).collect();
        let find = async |id: &str| {
            Sandbox::find(&self.api, &self.atespace, Id::parse(id).ok_or_else(|| missing(id))?).await
        };
        match (head.method.as_str(), &segments[..]) {
            ("POST", ["sandboxes"]) => self.create(parse(body)?, header(head, "idempotency-key")).await,
            ("GET", ["sandboxes"]) if path.starts_with("/v2") => self.list(&query).await,
            ("GET", ["sandboxes", id]) if *id != "metrics" => self.show(&find(id).await?).await,
            ("DELETE", ["sandboxes", id]) => self.kill(&find(id).await?).await,
            ("POST", ["sandboxes", id, "connect" | "resume"]) => {
                self.connect(&find(id).await?, parse(body)?).await
            }
            ("POST", ["sandboxes", id, "timeout"]) => self.set_timeout(&find(id).await?, parse(body)?).await,
            ("POST", ["sandboxes", id, "pause"]) => self.pause(&find(id).await?, parse(body)?).await,
            ("POST", ["sandboxes", id, "fork"]) => self.fork(&find(id).await?, parse(body)?).await,
            ("POST", ["sandboxes", id, "snapshots"]) => {
                self.take_snapshot(&find(id).await?, parse(body)?).await
            }
            ("GET", ["sandboxes", id, "metrics"]) => self.metrics(&find(id).await?, &query).await,
            ("PUT", ["sandboxes", id, "network"]) => self.set_network(&find(id).await?, parse(body)?).await,
            ("PUT", ["sandboxes", id, "paused-retention"]) => {
                self.set_retention(&find(id).await?, parse(body)?).await
            }
            ("GET", ["snapshots"]) => self.list_snapshots(&query).await,
            ("DELETE", ["templates", id]) if *id != "tags" => {
                self.delete_snapshot(&percent_decode_str(id).decode_utf8_lossy()).await
            }
            _ => Err(wire::not_served(&head.method, path)),
        }
    }
}
