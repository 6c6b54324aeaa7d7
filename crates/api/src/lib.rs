//! Protos, parsed names and quantities, validation and manifests.

pub mod capabilities;
mod codec;
pub mod names;
mod proto;
pub mod quantity;

pub use proto::DESCRIPTOR_SET;
pub use proto::hibernal::v1 as hibernal;
pub use proto::substrate::ateapi::v1 as ate;
