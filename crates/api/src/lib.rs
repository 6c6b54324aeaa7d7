//! Protos, parsed names and quantities, validation and manifests.

pub mod access;
pub mod admit;
pub mod alarms;
pub mod cached;
pub mod capabilities;
pub mod client;
pub mod cluster;
mod codec;
pub mod egress;
pub mod entrance;
pub mod fidelity;
mod field;
pub mod gate;
pub mod hosts;
pub mod lease;
pub mod location;
pub mod manifest;
mod messages;
pub mod names;
pub mod node;
mod pre_v1_messages;
mod proto;
pub mod quantity;
mod suggest;
pub mod volumes;
pub mod weak_map;

pub use codec::deferring_unknown_fields;
pub use proto::ateapi as pre_v1;
pub use proto::hibernal::v1 as hibernal;
pub use proto::substrate::ateapi::v1 as ate;
pub use proto::substrate::credprovider::v1 as provider;
pub use proto::{DESCRIPTOR_SET, DESCRIPTORS};

/// Those that this process may use.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
