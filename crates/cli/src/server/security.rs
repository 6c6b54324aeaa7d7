//! The server's flags for egress, identity and access.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use hibernal_api::ate::Quota;
use hibernal_api::egress::is_host_name;
use hibernal_api::quantity::parse_bytes;
use hibernal_e2b::Egress;
use hibernal_egress::IpNet;

const HEADING: &str = "Security";

#[derive(clap::Args)]
pub struct EgressOptions {
    /// A private or loopback range that allowed names may resolve into
    #[arg(long, value_name = "CIDR", value_parser = range, value_delimiter = ',', help_heading = HEADING)]
    pub egress_allow_private: Vec<IpNet>,
    /// More CAs to trust for the origins of https rules
    #[arg(long, value_name = "PEM", help_heading = HEADING)]
    pub egress_ca_file: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct AccessOptions {
    /// A YAML file of credential providers, and of what each atespace is granted
    #[arg(long, value_name = "PATH", help_heading = HEADING)]
    pub credential_config: Option<PathBuf>,
    /// The `iss` of actors' JWTs, which must lead to the API's address
    #[arg(long, value_name = "URL", default_value = "https://idp.ate-system.svc", value_parser = origin, help_heading = HEADING)]
    pub issuer: http::Uri,
    /// A YAML file of the OIDC issuers whose tokens are accepted
    #[arg(long, value_name = "PATH", help_heading = HEADING)]
    pub authentication_config: Option<PathBuf>,
    /// Users who are always global owners
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = bare_id, help_heading = HEADING)]
    pub authz_bootstrap_owners: Vec<String>,
    /// Client certificates that may reach every actor through the gateway
    #[arg(long, value_name = "ID", value_delimiter = ',', help_heading = HEADING)]
    pub ingress_allowed_spiffe_ids: Vec<String>,
    /// Give each user an atespace of their own, with a quota, when they sign in
    #[arg(long, help_heading = HEADING)]
    pub user_atespaces: bool,
    /// For atespaces that have no quota of their own [default: none, but actors=100,memory=8Gi,stored=20Gi for a user's]
    #[arg(long, value_name = "actors=N,memory=Q,stored=Q", value_parser = quota, help_heading = HEADING)]
    pub default_quota: Option<Quota>,
}

#[derive(clap::Args)]
pub struct TlsOptions {
    /// One more name or address for the server's certificate
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    pub tls_name: Vec<String>,
    /// Actors get host names under this domain
    #[arg(long, value_parser = domain, help_heading = HEADING)]
    pub domain: Option<String>,
    /// Your own certificate and chain, for the API's and the actors' host names
    #[arg(long, value_name = "PEM", requires = "tls_key", help_heading = HEADING)]
    pub tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "PEM", requires = "tls_cert", help_heading = HEADING)]
    pub tls_key: Option<PathBuf>,
    /// More CAs whose client certificates are accepted
    #[arg(long, value_name = "PEM", help_heading = HEADING)]
    pub client_ca_file: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct E2bOptions {
    /// What E2B sandboxes may reach: nothing, the hosts that each lists, or the whole internet
    #[arg(long, value_name = "none|listed|all", default_value = "none", value_parser = e2b_egress, help_heading = HEADING)]
    pub e2b_egress: Egress,
    /// Let anyone reach an E2B sandbox's ports, unless it asks for its traffic token
    #[arg(long, help_heading = HEADING)]
    pub e2b_public_ports: bool,
}

fn range(text: &str) -> Result<IpNet> {
    let range = text.parse().ok().or_else(|| Some(text.parse::<std::net::IpAddr>().ok()?.into()));
    range.context("write it as an address or a range, such as 10.0.0.0/8")
}

fn origin(text: &str) -> Result<http::Uri> {
    let url = text.parse::<http::Uri>().ok();
    url.filter(|url| url.scheme_str() == Some("https") && url.path() == "/" && url.query().is_none())
        .context("write it as https://HOST[:PORT], with no path")
}

fn bare_id(text: &str) -> Result<String> {
    ensure!(!text.trim().is_empty() && !text.starts_with("user:"), "give the id alone, with no \"user:\"");
    Ok(text.trim().into())
}

fn domain(text: &str) -> Result<String> {
    let domain = text.trim_start_matches("*.").trim_matches('.').to_ascii_lowercase();
    ensure!(is_host_name(&domain), "give a DNS name, such as actors.example.com");
    Ok(domain)
}

fn e2b_egress(text: &str) -> Result<Egress> {
    match text {
        "none" => Ok(Egress::None),
        "listed" => Ok(Egress::Listed),
        "all" => Ok(Egress::All),
        _ => bail!("use none, listed or all"),
    }
}

fn quota(text: &str) -> Result<Quota> {
    let mut quota = Quota::default();
    for limit in text.split(',') {
        match limit.trim().split_once('=') {
            Some(("actors", count)) => quota.actors = count.parse::<u32>()?.into(),
            Some(("memory", bytes)) => quota.memory_bytes = parse_bytes(bytes)?,
            Some(("stored", bytes)) => quota.stored_bytes = parse_bytes(bytes)?,
            _ => bail!("write it as actors=100,memory=8Gi,stored=20Gi, or with some of those"),
        }
    }
    Ok(quota)
}
