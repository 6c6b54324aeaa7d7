//! Protos, parsed names and quantities, validation and manifests.

pub mod admit;
pub mod capabilities;
mod codec;
pub mod entrance;
pub mod fidelity;
mod field;
pub mod location;
pub mod manifest;
mod messages;
pub mod names;
pub mod node;
mod proto;
pub mod quantity;
mod suggest;
pub mod weak_map;

pub use proto::DESCRIPTOR_SET;
pub use proto::hibernal::v1 as hibernal;
pub use proto::substrate::ateapi::v1 as ate;
