//! The manifest: magic, format version, a protobuf message, and the BLAKE3 hash of those three.

use std::collections::BTreeMap;
use std::path::Path;

use prost::Message;

use crate::Error;

pub const FORMAT_VERSION: u32 = 1;
pub(crate) const FILE: &str = "manifest";
const MAGIC: &[u8; 8] = b"HIBERNAL";

#[derive(Clone, PartialEq, Message)]
pub struct Manifest {
    #[prost(message, required, tag = "1")]
    pub provenance: Provenance,
    /// By path within the snapshot.
    #[prost(btree_map = "string, message", tag = "2")]
    pub(crate) objects: BTreeMap<String, Object>,
    /// By tree name.
    #[prost(btree_map = "string, message", tag = "3")]
    pub trees: BTreeMap<String, TreeSummary>,
}

/// What a snapshot needs beside itself.
#[derive(Clone, PartialEq, Message, serde::Serialize, serde::Deserialize)]
pub struct Provenance {
    #[prost(string, tag = "1")]
    pub runsc_digest: String,
    #[prost(string, tag = "2")]
    pub guest_digest: String,
    /// References with digests.
    #[prost(string, repeated, tag = "3")]
    pub images: Vec<String>,
    /// The id of the golden snapshot whose root file system changes lie under this one's, or empty.
    #[prost(string, tag = "4")]
    pub golden_id: String,
    /// The disk and process limits in force, which may have come from the node's defaults.
    #[prost(uint64, tag = "5")]
    pub disk_bytes: u64,
    #[prost(uint64, tag = "6")]
    pub processes: u64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Object {
    #[prost(uint64, tag = "1")]
    pub(crate) size: u64,
    #[prost(bytes = "vec", tag = "2")]
    pub(crate) blake3: Vec<u8>,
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
    pub(crate) fn seal(&self) -> Vec<u8> {
        let mut bytes = [&MAGIC[..], &FORMAT_VERSION.to_le_bytes(), &self.encode_to_vec()].concat();
        bytes.extend(blake3::hash(&bytes).as_bytes());
        bytes
    }

    pub(crate) fn unseal(bytes: &[u8], path: &Path) -> Result<Self, Error> {
        let damaged = |how| Error::Damaged { path: path.to_owned(), how };
        let (sealed, hash) = bytes.split_last_chunk::<32>().ok_or_else(|| damaged("it is cut short"))?;
        let rest = sealed.strip_prefix(MAGIC).ok_or_else(|| damaged("it is not a manifest"))?;
        if blake3::hash(sealed) != *hash {
            return Err(damaged("its checksum does not match"));
        }
        let (version, message) = rest.split_first_chunk().ok_or_else(|| damaged("it is cut short"))?;
        match u32::from_le_bytes(*version) {
            FORMAT_VERSION => Self::decode(message).map_err(|_| damaged("it does not parse")),
            version => Err(Error::TooNew { path: path.to_owned(), version }),
        }
    }
}
