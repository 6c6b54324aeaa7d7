//! The `curl` line that reaches an actor.

use anyhow::Result;
use hibernal_api::names::ActorKey;

use crate::client::Connection;
use crate::client::config::{ClientConfig, given};

pub async fn curl(api: &Connection, actor: &ActorKey, port: u16, url: &str, public: bool) -> Result<String> {
    let (config, parsed) = (api.config(), url.parse::<http::Uri>()?);
    if config.cluster.ca.is_some() {
        // The gateway may be out of reach, and neither the CA nor the token is in a file.
        let (name, atespace) = (&actor.name, &actor.atespace);
        return Ok(format!("kubectl ate proxy actor {name} -a {atespace} 8000:{port}"));
    }
    let host = parsed.host().unwrap_or_default();
    let is_tls = parsed.scheme_str() == Some("https");
    // No certificate covers every name under localhost, so there the headers pick the actor.
    let by_headers = is_tls && host.ends_with(".localhost");
    let mut line = "curl".to_owned();
    if by_headers {
        line += &format!(" -H 'ate-target-actor: {actor}' -H 'hibernal-port: {port}'");
    }
    if let Some(file) = given(&config.ca_file)
        && (by_headers || is_tls && ca_vouches_for(config, host).await)
    {
        line += &format!(" --cacert {}", quoted(file));
    }
    line += &match given(&config.token_file) {
        _ if public => String::new(),
        Some(file) if file == "-" => " -H \"hibernal-token: $TOKEN\"".into(),
        Some(file) => format!(" -H \"hibernal-token: $(cat {})\"", quoted(file)),
        None => format!(" --cert {}", quoted(&config.cert_file)),
    };
    Ok(format!("{line} {}", if by_headers { api.gateway().await?.to_string() } else { url.into() }))
}

/// An actor's host name may have the installation's certificate or the operator's. The API shows the same.
async fn ca_vouches_for(config: &ClientConfig, host: &str) -> bool {
    let probe = ClientConfig { server_name: host.into(), token_file: Default::default(), ..config.clone() };
    Connection::open(&probe).await.is_ok()
}

/// As one word for a POSIX shell.
fn quoted(path: &std::path::Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if is_plain { text.into_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
