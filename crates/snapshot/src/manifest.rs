//! The manifest: a header, then one sealed protobuf message.

use std::collections::BTreeMap;

use hibernal_api::node::{Secret, SnapshotRef};
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::cipher::{Cipher, HEADER_BYTES};

pub const FORMAT_VERSION: u32 = 1;
pub(crate) const SUFFIX: &str = "/manifest";
const MAGIC: &[u8; 8] = b"HIBERNAL";

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct Manifest {
    #[prost(message, required, tag = "1")]
    pub provenance: Provenance,
    /// Runs name a pack by its place here. A place that no run names is left empty.
    #[prost(message, repeated, tag = "2")]
    pub(crate) packs: Vec<PackRef>,
    #[prost(btree_map = "string, message", tag = "3")]
    pub(crate) trees: BTreeMap<String, Tree>,
}

/// What a snapshot needs beside itself.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[prost(skip_debug)]
pub struct Provenance {
    #[prost(string, tag = "1")]
    pub runsc_digest: String,
    #[prost(string, tag = "2")]
    pub guest_digest: String,
    /// References with digests.
    #[prost(string, repeated, tag = "3")]
    pub images: Vec<String>,
    #[prost(message, optional, tag = "4")]
    pub base: Option<Base>,
    /// The disk and process limits in force, which may have come from the node's defaults.
    #[prost(uint64, tag = "5")]
    pub disk_bytes: u64,
    #[prost(uint64, tag = "6")]
    pub processes: u64,
    #[prost(string, repeated, tag = "7")]
    pub cpu_features: Vec<String>,
}

/// The golden snapshot whose root file system changes lie under a snapshot's own.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[prost(skip_debug)]
pub struct Base {
    #[prost(string, tag = "1")]
    pub(crate) uri: String,
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) key: Vec<u8>,
    /// Its manifest, and the packs of its root file systems.
    #[prost(string, repeated, tag = "3")]
    pub(crate) objects: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub(crate) struct PackRef {
    #[prost(string, tag = "1")]
    pub(crate) uri: String,
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) key: Vec<u8>,
    /// Of the object as it is stored.
    #[prost(uint64, tag = "3")]
    pub(crate) size: u64,
    #[prost(bytes = "vec", tag = "4")]
    pub(crate) blake3: Vec<u8>,
    #[prost(uint64, tag = "5")]
    pub(crate) table_offset: u64,
    #[prost(uint64, tag = "6")]
    pub(crate) plain_bytes: u64,
    /// How much of that this snapshot uses, counting a block each time.
    #[prost(uint64, tag = "7")]
    pub(crate) live_bytes: u64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Tree {
    #[prost(message, required, tag = "1")]
    pub(crate) summary: TreeSummary,
    /// The listing is stored as a file is. These are its size and its encoded runs.
    #[prost(uint64, tag = "2")]
    pub(crate) listing_bytes: u64,
    #[prost(bytes = "vec", tag = "3")]
    pub(crate) listing: Vec<u8>,
    /// Every pack that the listing or a file is in.
    #[prost(uint32, repeated, tag = "4")]
    pub(crate) packs: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct TreeSummary {
    #[prost(uint64, tag = "1")]
    pub entries: u64,
    /// Of file contents, without holes.
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    /// A directory of a lower layer was renamed, which [`crate::tree::Target::Merged`] cannot replay.
    #[prost(bool, tag = "3")]
    pub has_redirects: bool,
}

impl Manifest {
    pub fn tree(&self, name: &str) -> Option<TreeSummary> {
        Some(self.trees.get(name)?.summary)
    }

    /// The size of its image of memory, if it has one.
    pub fn memory_bytes(&self) -> Option<u64> {
        Some(self.tree(crate::MEMORY)?.bytes)
    }

    pub(crate) fn used_packs(&self) -> impl Iterator<Item = &PackRef> {
        self.packs.iter().filter(|pack| !pack.uri.is_empty())
    }

    /// Of a golden snapshot that is only another's base, the rest may have been collected.
    pub(crate) fn needed_packs(&self, as_base: Option<&Base>) -> impl Iterator<Item = &PackRef> {
        self.used_packs().filter(move |pack| as_base.is_none_or(|base| base.objects.contains(&pack.uri)))
    }

    pub(crate) fn seal(&self, key: &Secret) -> Vec<u8> {
        let cipher = Cipher::new(MAGIC, key);
        [cipher.header(), &cipher.seal(0, self.encode_to_vec())].concat()
    }

    pub(crate) fn unseal(mut object: Vec<u8>, key: &Secret, uri: &str) -> Result<Self, Error> {
        let cipher = Cipher::new(MAGIC, key);
        cipher.check_header(&object, uri)?;
        let decoded = Self::decode(cipher.open(0, &mut object[HEADER_BYTES..], uri)?).ok();
        decoded
            .filter(Self::is_coherent)
            .ok_or_else(|| Error::Damaged { uri: uri.into(), how: "it does not parse" })
    }

    /// Whether its places and offsets can be used unchecked.
    fn is_coherent(&self) -> bool {
        let is_used = |place: &u32| self.packs.get(*place as usize).is_some_and(|pack| !pack.uri.is_empty());
        self.trees.values().flat_map(|tree| &tree.packs).all(is_used)
            && self.used_packs().all(PackRef::is_coherent)
    }
}

impl Base {
    pub fn snapshot(&self) -> SnapshotRef {
        SnapshotRef { uri: self.uri.clone(), key: secret(&self.key) }
    }
}

impl PackRef {
    pub(crate) fn secret(&self) -> Secret {
        secret(&self.key)
    }
}

/// A key of the wrong size opens nothing, and so is reported as damage.
fn secret(bytes: &[u8]) -> Secret {
    Secret(bytes.try_into().unwrap_or_default())
}

#[cfg(test)]
mod fuzz;
