//! Who may do what: the roles, and what the ingress asks of the control plane.

use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use tonic::Status;
use x509_parser::extensions::GeneralName;

use crate::cached::Validity;
use crate::names::ActorKey;

/// Before the id of each member of a binding.
pub const MEMBER_PREFIX: &str = "user:";
pub const MAX_USER_LENGTH: usize = 512 - MEMBER_PREFIX.len();

/// Of OIDC, under an issuer's URL.
pub const DISCOVERY_PATH: &str = "/.well-known/openid-configuration";

/// The token in an `Authorization` header. Another scheme reads as an empty one.
pub fn bearer(headers: &http::HeaderMap) -> Option<&str> {
    let parts = headers.get(http::header::AUTHORIZATION)?.to_str().unwrap_or_default().split_once(' ');
    let bearer = parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    Some(bearer.map_or("", |(_, token)| token.trim()))
}

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Viewer,
    Editor,
    Owner,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Viewer => "viewer",
            Self::Editor => "editor",
            Self::Owner => "owner",
        }
    }
}

impl FromStr for Role {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let mut roles = [Self::Viewer, Self::Editor, Self::Owner].into_iter();
        roles.find(|role| role.name() == name).ok_or("is not a role; use owner, editor or viewer")
    }
}

/// The SPIFFE ID in a client certificate that a listener has verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certified(pub Arc<str>);

impl Certified {
    /// A certificate names one identity, or none that counts.
    pub fn by(chain: Option<&[impl AsRef<[u8]>]>) -> Option<Self> {
        let (_, leaf) = x509_parser::parse_x509_certificate(chain?.first()?.as_ref()).ok()?;
        let names = &leaf.subject_alternative_name().ok()??.value.general_names;
        let mut uris =
            names.iter().filter_map(|name| if let GeneralName::URI(uri) = name { Some(*uri) } else { None });
        uris.next()
            .filter(|uri| uri.starts_with("spiffe://") && uris.next().is_none())
            .map(|uri| Self(uri.into()))
    }
}

/// When the first certificate of a chain ends.
pub fn expiry_of(chain: Option<&[impl AsRef<[u8]>]>) -> Option<SystemTime> {
    let (_, leaf) = x509_parser::parse_x509_certificate(chain?.first()?.as_ref()).ok()?;
    Some(SystemTime::UNIX_EPOCH + Duration::from_secs(leaf.validity().not_after.timestamp().try_into().ok()?))
}

#[derive(Clone, Copy)]
pub enum Proof<'a> {
    Nothing,
    Bearer(&'a [u8]),
    Certificate(&'a Certified),
    Link(&'a str),
}

impl<'a> Proof<'a> {
    pub fn of(bearer: Option<&'a [u8]>, certified: Option<&'a Certified>) -> Self {
        bearer.map(Self::Bearer).or(certified.map(Self::Certificate)).unwrap_or(Self::Nothing)
    }
}

#[derive(Clone)]
pub struct Admission {
    pub validity: Validity,
    /// Set if it was a link that let the request in.
    pub link_expiry: Option<SystemTime>,
    /// Nothing let it in but that the port is public.
    pub is_public: bool,
}

#[async_trait]
pub trait Warden: Send + Sync + 'static {
    /// UNAUTHENTICATED or PERMISSION_DENIED, whether or not the actor exists. With no target, it only
    /// checks that the proof is somebody's.
    async fn admit(&self, proof: Proof<'_>, target: Option<(&ActorKey, u16)>) -> Result<Admission, Status>;
}
