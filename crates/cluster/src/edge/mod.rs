//! What the ingress and the egress ask of the control plane, between processes.

mod changes;
mod client;
mod memory;
mod service;

use std::fmt;

use hibernal_api::access::{Certified, Proof};

pub use self::client::{Edge, Settings};
pub use self::service::service;
use crate::proto::shown_proof::Kind;
use crate::proto::{GatewaySettings, Ruling, ShownProof};

impl ShownProof {
    fn of(proof: Proof<'_>) -> Self {
        let kind = match proof {
            Proof::Nothing => None,
            Proof::Bearer(bearer) => Some(Kind::Bearer(bearer.into())),
            Proof::Certificate(certified) => Some(Kind::SpiffeId(certified.0.as_ref().into())),
            Proof::Link(link) => Some(Kind::Link(link.into())),
        };
        Self { kind }
    }

    /// A certificate's id is put in `certified`, for the proof to borrow.
    fn read<'a>(&'a self, certified: &'a mut Option<Certified>) -> Proof<'a> {
        match &self.kind {
            None => Proof::Nothing,
            Some(Kind::Bearer(bearer)) => Proof::Bearer(bearer),
            Some(Kind::SpiffeId(id)) => Proof::Certificate(certified.insert(Certified(id.as_str().into()))),
            Some(Kind::Link(link)) => Proof::Link(link),
        }
    }
}

macro_rules! hide {
    ($($secret:ty),+) => {$(
        impl fmt::Debug for $secret {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(concat!(stringify!($secret), "(..)"))
            }
        }
    )+};
}

hide!(ShownProof, Ruling, GatewaySettings);
