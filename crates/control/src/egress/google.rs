//! Google Secret Manager, and Google access tokens, with the server's own application default credentials.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use gcp_auth::{Token, TokenProvider};
use reqwest::{Client, Method, StatusCode};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tonic::{Code, Status};

use crate::errors::Result;

pub const SECRET_MANAGER: &str = "secretmanager.googleapis.com";
pub const TOKENS: &str = "oauth2.googleapis.com";
/// The account that the server itself runs as.
const OWN_ACCOUNT: &str = "default";
const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
/// Under the margin at which the library makes a new token.
const MARGIN: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Google(OnceCell<(Arc<dyn TokenProvider>, Client)>);

impl Google {
    /// `projects/P[/locations/L]/secrets/S/versions/V[/keys/K]`.
    pub async fn secret(&self, path: &[String]) -> Result<Vec<u8>> {
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        let (version, key) = match &path[..] {
            [version @ .., "keys", key] => (version, Some(*key)),
            version => (version, None),
        };
        let host = match version {
            ["projects", _, "secrets", _, "versions", _] => SECRET_MANAGER.into(),
            ["projects", _, "locations", location, "secrets", _, "versions", _]
                if is_made_of(location, "-") =>
            {
                format!("secretmanager.{location}.rep.googleapis.com")
            }
            _ => String::new(),
        };
        if host.is_empty() || !version.iter().all(|segment| is_made_of(segment, "-_.:")) {
            return Err(Status::invalid_argument(
                "write its path as projects/P[/locations/L]/secrets/S/versions/V[/keys/K]",
            ));
        }
        let reply =
            self.call(Method::GET, format!("https://{host}/v1/{}:access", version.join("/")), None).await?;
        let payload =
            BASE64_STANDARD.decode(reply["payload"]["data"].as_str().unwrap_or_default()).map_err(down)?;
        let Some(key) = key else { return Ok(payload) };
        match serde_json::from_slice::<Value>(&payload).ok().as_ref().and_then(|object| object.get(key)) {
            Some(Value::String(text)) => Ok(text.as_bytes().into()),
            Some(Value::Number(number)) => Ok(number.to_string().into()),
            _ => Err(Status::not_found(format!("the secret is not a JSON object with text under {key:?}"))),
        }
    }

    /// Also returns until when it may be handed out.
    pub async fn access_token(&self, account: &str) -> Result<(String, SystemTime)> {
        if account == OWN_ACCOUNT {
            let (token, _) = self.own_token().await?;
            return Ok((
                token.as_str().into(),
                SystemTime::UNIX_EPOCH + token.expires_at().as_duration().unsigned_abs() - MARGIN,
            ));
        }
        let url = format!(
            "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/{account}:generateAccessToken"
        );
        let reply = self.call(Method::POST, url, Some(json!({"scope": [SCOPE]}))).await?;
        let expiry =
            reply["expireTime"].as_str().and_then(|time| time.parse::<prost_types::Timestamp>().ok());
        let read = reply["accessToken"].as_str().zip(expiry.and_then(|time| SystemTime::try_from(time).ok()));
        read.map(|(token, expiry)| (token.into(), expiry - MARGIN))
            .ok_or_else(|| down("its reply has no token"))
    }

    async fn own_token(&self) -> Result<(Arc<Token>, &Client)> {
        let connect = async || {
            let client =
                Client::builder().redirect(reqwest::redirect::Policy::none()).build().map_err(down)?;
            Result::Ok((gcp_auth::provider().await.map_err(down)?, client))
        };
        let (provider, client) = self.0.get_or_try_init(connect).await?;
        Ok((provider.token(&[SCOPE]).await.map_err(down)?, client))
    }

    async fn call(&self, method: Method, url: String, body: Option<Value>) -> Result<Value> {
        let (token, client) = self.own_token().await?;
        let mut request = client.request(method, url).bearer_auth(token.as_str());
        if let Some(body) = body {
            request = request.header("content-type", "application/json").body(body.to_string());
        }
        let reply = request.send().await.map_err(down)?;
        match reply.status() {
            StatusCode::OK => serde_json::from_slice(&reply.bytes().await.map_err(down)?).map_err(down),
            status => {
                let is_final = status.is_client_error() && !matches!(status.as_u16(), 401 | 408 | 429);
                let code = if is_final { Code::PermissionDenied } else { Code::Unavailable };
                Err(Status::new(code, format!("Google answered {status}")))
            }
        }
    }
}

fn is_made_of(segment: &str, punctuation: &str) -> bool {
    segment.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// The cause is for the operator, and the status for the actor.
fn down(cause: impl std::fmt::Display) -> Status {
    tracing::warn!("cannot get a credential from Google: {cause}");
    Status::unavailable("Google cannot be reached, or the server has no credentials for it")
}
