//! The generated code and its descriptors.

use std::{fmt, sync::LazyLock};

use prost_reflect::{DescriptorPool, MessageDescriptor};

include!(concat!(env!("OUT_DIR"), "/packages.rs"));

/// An encoded `FileDescriptorSet` of every package and their imports.
pub const DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

pub static DESCRIPTORS: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTOR_SET).expect("the build checked the descriptors"));

pub(crate) fn descriptor<M: prost::Name>() -> MessageDescriptor {
    DESCRIPTORS.get_message_by_name(&M::full_name()).expect("messages are generated from these descriptors")
}

/// Values are often secrets, so they stay out of logs.
impl fmt::Debug for substrate::ateapi::v1::EnvVar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EnvVar").field("name", &self.name).finish_non_exhaustive()
    }
}
