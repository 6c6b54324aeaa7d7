//! What the egress gateway asks of the control plane, and the parts of a rule that both read.

use std::str::FromStr;

use async_trait::async_trait;
use tonic::Status;

use crate::ate;
use crate::cached::Valid;
use crate::names::is_subdomain;
use crate::node::ActorId;

/// The gateway's name as a client of providers and of the API.
pub const GATEWAY_SPIFFE_ID: &str = "spiffe://cluster.local/ns/ate-system/sa/atenet-egress";
/// The provider that is our own store.
pub const OWN_PROVIDER: &str = "hibernal.local";

/// A key and its chain, in DER.
#[derive(Clone)]
pub struct Certificate {
    pub chain: Vec<Vec<u8>>,
    pub pkcs8: Vec<u8>,
}

#[async_trait]
pub trait Authority: Send + Sync + 'static {
    /// An instance of the actor is starting, perhaps from another template than its last.
    fn expect(&self, _actor: &ActorId) {}

    /// Its own, or else its template's.
    async fn rules(&self, actor: &ActorId) -> Result<Valid<Vec<ate::EgressRule>>, Status>;

    /// What takes the header's place, without the prefix. UNAVAILABLE if a later try may work.
    async fn credential(
        &self,
        actor: &ActorId,
        header: &ate::CredentialHeader,
    ) -> Result<Valid<Vec<u8>>, Status>;

    async fn actor_certificate(&self, actor: &ActorId) -> Result<Valid<Certificate>, Status>;

    /// What the gateway shows an actor that connects to `host`.
    async fn host_certificate(&self, host: &str) -> Result<Valid<Certificate>, Status>;
}

#[async_trait]
pub trait KubernetesSecrets: Send + Sync + 'static {
    /// `None` if there is no such Secret or key. The names have been checked.
    async fn read(&self, namespace: &str, name: &str, key: &str) -> Result<Option<Vec<u8>>, Status>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http,
    Https,
    TlsPassthrough,
    Tcp,
}

impl Protocol {
    pub fn field(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
            Self::TlsPassthrough => "tls_passthrough",
            Self::Tcp => "tcp",
        }
    }
}

/// A rule of any protocol.
pub struct RuleParts<'a> {
    pub protocol: Protocol,
    pub hostnames: &'a [String],
    pub ports: Option<&'a ate::Ports>,
    pub effects: Option<&'a ate::HttpRuleEffects>,
    pub allow_websocket: bool,
}

impl ate::EgressRule {
    /// `None` for `all`.
    pub fn parts(&self) -> Option<RuleParts<'_>> {
        let (protocol, hostnames, ports, effects, allow_websocket) = match self {
            Self { http: Some(it), .. } => {
                (Protocol::Http, &it.hostnames, &it.ports, &it.effects, it.allow_websocket)
            }
            Self { https: Some(it), .. } => {
                (Protocol::Https, &it.hostnames, &it.ports, &it.effects, it.allow_websocket)
            }
            Self { tls_passthrough: Some(it), .. } => {
                (Protocol::TlsPassthrough, &it.hostnames, &it.ports, &None, false)
            }
            Self { tcp: Some(it), .. } => (Protocol::Tcp, &it.hostnames, &it.ports, &None, false),
            _ => return None,
        };
        Some(RuleParts {
            protocol,
            hostnames,
            ports: ports.as_ref(),
            effects: effects.as_ref(),
            allow_websocket,
        })
    }
}

impl RuleParts<'_> {
    /// `None` stands for all of them.
    pub fn ports(&self) -> impl Iterator<Item = Option<u16>> {
        self.ports.into_iter().flat_map(|ports| {
            ports.numbers.iter().map(|port| Some(*port as u16)).chain(ports.all.map(|_| None))
        })
    }
}

/// Whether it is a lower-case DNS name. A last label that is a number would be read as an IPv4 address.
pub fn is_host_name(text: &str) -> bool {
    let last = text.rsplit('.').next().unwrap_or_default();
    is_subdomain(text) && !last.starts_with("0x") && !last.bytes().all(|byte| byte.is_ascii_digit())
}

/// `ate-secret://PROVIDER/PATH`.
#[derive(Debug, PartialEq)]
pub struct CredentialUri {
    pub provider: String,
    pub path: Vec<String>,
}

impl FromStr for CredentialUri {
    type Err = &'static str;

    fn from_str(uri: &str) -> Result<Self, Self::Err> {
        let parts = uri.strip_prefix("ate-secret://").and_then(|rest| rest.split_once('/'));
        let (provider, path) = parts.ok_or("write it as ate-secret://PROVIDER/PATH")?;
        let path: Vec<_> = path.split('/').map(String::from).collect();
        if !is_subdomain(provider) {
            Err("its provider must be a lower-case DNS name, with no port or user")
        } else if uri.contains(['?', '#']) || !uri.bytes().all(|byte| byte.is_ascii_graphic()) {
            Err("it must have no query, fragment, space or control character")
        } else if path.len() < 2 || path.iter().any(|segment| matches!(segment.as_str(), "" | "." | "..")) {
            Err("its path needs two or more segments, none of them empty, '.' or '..'")
        } else {
            Ok(Self { provider: provider.into(), path })
        }
    }
}

/// A credential as it goes in a header, if it can.
pub fn header_safe(mut secret: &[u8]) -> Option<&[u8]> {
    while let [rest @ .., b'\r' | b'\n'] = secret {
        secret = rest;
    }
    Some(secret).filter(|secret| !secret.is_empty() && !secret.iter().any(u8::is_ascii_control))
}
