//! The roles as processes of their own: their identities, and the calls between them.

mod admission;
mod authority;
pub mod edge;
pub mod identity;
mod join;
mod lease;
mod link;
mod listener;
pub mod node_client;
pub mod node_server;
mod node_wire;
mod peer;
pub mod registry;
pub mod registry_client;

pub use admission::{Account, Admission};
pub use authority::Authority;
pub use identity::{Identity, Trust};
pub use join::Applicant;
pub use link::{Link, was_not_sent};
pub use listener::{Caller, Door, Doors, serve};
pub use peer::{Peer, Role};

#[allow(clippy::large_enum_variant, reason = "generated")]
pub mod proto {
    tonic::include_proto!("hibernal.cluster.v1");
}
