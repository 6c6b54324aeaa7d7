//! The `curl` line that reaches an actor.

use anyhow::Result;
use hibernal_api::names::ActorKey;

use crate::client::config::given;
use crate::client::{Connection, tls};

pub async fn curl(api: &Connection, actor: &ActorKey, port: u16, url: &str, public: bool) -> Result<String> {
    let (config, parsed) = (api.config(), url.parse::<http::Uri>()?);
    let is_tls = parsed.scheme_str() == Some("https");
    // No certificate covers every name under localhost, so there the headers pick the actor.
    let by_headers = is_tls && parsed.host().is_some_and(|host| host.ends_with(".localhost"));
    let mut line = "curl".to_owned();
    if by_headers {
        line += &format!(" -H 'ate-target-actor: {actor}' -H 'hibernal-port: {port}'");
    }
    // The installation's own CA does not vouch for the operator's domain.
    if let Some(file) = given(&config.ca_file)
        && (by_headers || is_tls && config.server_name != tls::API_NAME)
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

/// As one word for a POSIX shell.
fn quoted(path: &std::path::Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if is_plain { text.into_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
