//! Who is at the other end of a connection between members.

use std::fmt;
use std::time::SystemTime;

use hibernal_api::access::{Certified, expiry_of};
use hibernal_api::cluster::MEMBER_ID_PREFIX;
use hibernal_api::hibernal::MemberRole;
use rustls::pki_types::CertificateDer;
use tonic::{Request, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Control,
    Node,
    Gateway,
}

/// The member that a verified certificate names, as `spiffe://hibernal.internal/ROLE/NAME`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub role: Role,
    pub name: String,
}

/// What a member's certificate says.
#[derive(Clone, Debug)]
pub(crate) struct Pass {
    pub peer: Peer,
    /// Tells this member from an earlier one of the same name.
    pub uid: String,
    pub expiry: SystemTime,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Control, Self::Node, Self::Gateway];

    pub fn name(self) -> &'static str {
        match self {
            Self::Control => "control",
            Self::Node => "node",
            Self::Gateway => "gateway",
        }
    }

    /// Control does not join: it holds the CA's key.
    pub(crate) fn joining(self) -> MemberRole {
        match self {
            Self::Control => MemberRole::Unspecified,
            Self::Node => MemberRole::Node,
            Self::Gateway => MemberRole::Gateway,
        }
    }
}

impl Peer {
    /// The caller, if it has one of these roles.
    pub fn calling<T>(request: &Request<T>, roles: &[Role]) -> Result<Self, Status> {
        match request.extensions().get::<Self>() {
            Some(peer) if roles.contains(&peer.role) => Ok(peer.clone()),
            Some(peer) => Err(Status::permission_denied(format!("{peer} may not make this call"))),
            None => Err(Status::unauthenticated("this call needs the certificate of a cluster's member")),
        }
    }

    /// From the chain that a handshake under one of [`crate::Identity`]'s configs has verified.
    pub fn of(chain: Option<&[CertificateDer<'_>]>) -> Option<Self> {
        Self::named(&Certified::by(chain)?)
    }

    pub fn named(certified: &Certified) -> Option<Self> {
        let (role, name) = certified.0.strip_prefix(MEMBER_ID_PREFIX)?.split_once('/')?;
        Some(Self { role: Role::ALL.into_iter().find(|it| it.name() == role)?, name: name.into() })
    }

    pub fn spiffe_id(&self) -> String {
        format!("{MEMBER_ID_PREFIX}{}/{}", self.role.name(), self.name)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.role.name(), self.name)
    }
}

impl Pass {
    pub fn of(chain: Option<&[CertificateDer<'_>]>) -> Option<Self> {
        let peer = Peer::of(chain)?;
        let (_, leaf) = x509_parser::parse_x509_certificate(chain?.first()?).ok()?;
        let uid = leaf.subject().iter_common_name().next()?.as_str().ok()?.into();
        Some(Self { peer, uid, expiry: expiry_of(chain)? })
    }
}
