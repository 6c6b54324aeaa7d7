//! The OAuth device flow (RFC 8628), against the issuer that the server names.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hibernal_api::access::DISCOVERY_PATH;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use crate::client::Connection;
use crate::client::config::given;
use crate::client::output::note;

const GRANT_TYPE: &str = "urn:ietf:params:oauth:grant-type:device_code";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The RFC's default pause between polls, and what `slow_down` adds to it.
const POLL_STEP: Duration = Duration::from_secs(5);
const MIN_PAUSE: Duration = Duration::from_millis(100);
const EXPIRED: &str = "the code expired before it was entered; run `hibernal login` again";

#[derive(Deserialize)]
struct ServerDiscovery {
    hibernal_login: Option<Login>,
}

#[derive(Deserialize)]
struct Login {
    issuer: String,
    client_id: String,
}

#[derive(Deserialize)]
struct IssuerDiscovery {
    device_authorization_endpoint: Option<String>,
    token_endpoint: String,
}

#[derive(Deserialize)]
struct Device {
    device_code: String,
    user_code: String,
    #[serde(alias = "verification_url")]
    verification_uri: String,
    verification_uri_complete: Option<String>,
    expires_in: u32,
    interval: Option<u32>,
}

#[derive(Deserialize)]
struct Tokens {
    id_token: Option<String>,
}

#[derive(Debug, Deserialize)]
struct Refusal {
    error: String,
    error_description: Option<String>,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "it answered {}", self.error)?;
        self.error_description.iter().try_for_each(|text| write!(f, " ({text})"))
    }
}

pub async fn id_token(api: &Connection) -> Result<String> {
    let discovery = async { anyhow::Ok(serde_json::from_slice(&api.document(DISCOVERY_PATH).await?)?) };
    let ServerDiscovery { hibernal_login } =
        discovery.await.context("cannot read the server's discovery document")?;
    let login = hibernal_login.context(
        "this server has no browser sign-in; ask its operator for a token, and give it with --token-file",
    )?;
    let mut http = reqwest::Client::builder().https_only(true).timeout(REQUEST_TIMEOUT);
    // An operator's private CA often signs the issuer's certificate too.
    if let Some(file) = given(&api.config().ca_file) {
        http = http.tls_certs_merge(reqwest::Certificate::from_pem_bundle(&std::fs::read(file)?)?);
    }
    authorize(&http.build()?, &login).await.with_context(|| format!("cannot sign in at {}", login.issuer))
}

async fn authorize(http: &reqwest::Client, Login { issuer, client_id }: &Login) -> Result<String> {
    let issuer: IssuerDiscovery =
        ask(http.get(format!("{}{DISCOVERY_PATH}", issuer.trim_end_matches('/')))).await?;
    let start = issuer.device_authorization_endpoint.context("it has no device flow; use --token-file")?;
    let device: Device =
        ask(http.post(start).form(&[("client_id", &**client_id), ("scope", "openid")])).await?;
    let page = device.verification_uri_complete.unwrap_or(device.verification_uri);
    note(format_args!("To sign in, open {page} and confirm the code {}", device.user_code));

    let form = [("grant_type", GRANT_TYPE), ("device_code", &device.device_code), ("client_id", client_id)];
    let mut pause = device.interval.map_or(POLL_STEP, |seconds| Duration::from_secs(seconds.into()));
    let polling = async {
        loop {
            sleep(pause.max(MIN_PAUSE)).await;
            let error = match ask::<Tokens>(http.post(&issuer.token_endpoint).form(&form)).await {
                Ok(tokens) => return tokens.id_token.context("it gave no id_token"),
                Err(error) => error,
            };
            match error.downcast_ref::<Refusal>().map(|refusal| refusal.error.as_str()) {
                Some("authorization_pending") => {}
                Some("slow_down") => pause += POLL_STEP,
                Some("expired_token") => bail!(EXPIRED),
                _ => return Err(error),
            }
        }
    };
    timeout(Duration::from_secs(device.expires_in.into()), polling).await.ok().context(EXPIRED)?
}

/// Some issuers send a refusal with status 200.
async fn ask<T: DeserializeOwned>(request: reqwest::RequestBuilder) -> Result<T> {
    let response = request.header("accept", "application/json").send().await?;
    let (status, url) = (response.status(), response.url().clone());
    let body = response.bytes().await?;
    if let Ok(refusal) = serde_json::from_slice::<Refusal>(&body) {
        bail!(refusal);
    }
    ensure!(status.is_success(), "{url} answered {status}");
    serde_json::from_slice(&body).with_context(|| format!("cannot read the answer of {url}"))
}
