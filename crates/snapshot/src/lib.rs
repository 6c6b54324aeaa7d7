//! Snapshots: their stored form, and its way to and from storage. `docs/snapshot-format.md` draws it.
//!
//! A snapshot is a few directory trees, memory being one. The `writer` cuts their files into blocks,
//! finds most in earlier snapshots' packs, and seals the rest into new `pack`s; a `manifest` ties them
//! together. New objects wait in the outbox until they are in `storage`, and then become `cache`.

mod blocks;
mod cache;
mod cipher;
mod manifest;
mod pack;
mod reader;
mod run;
mod stamps;
mod storage;
mod table;
pub mod tree;
mod vault;
pub mod view;
mod writer;

use std::io;

pub use cache::Pin;
pub use manifest::{Base, FORMAT_VERSION, Manifest, Provenance, TreeSummary};
pub use reader::{Snapshot, StagedTree};
pub use stamps::Stamps;
pub use vault::{Presence, Vault};
pub use writer::{Writer, Written};

/// The tree that holds the runtime's own image of memory.
const MEMORY: &str = "memory";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{uri} is missing")]
    Missing { uri: String },
    #[error("{uri} is damaged: {how}")]
    Damaged { uri: String, how: &'static str },
    #[error("{uri} has format version {version}, which is newer than this Hibernal; upgrade it")]
    TooNew { uri: String, version: u32 },
    /// A later try may work.
    #[error("cannot reach {uri}: {cause}")]
    Unreachable { uri: String, cause: String },
    #[error("storage refused {uri}: {cause}")]
    Refused { uri: String, cause: String },
    #[error("{0} is not in storage yet")]
    Unsent(String),
    /// This machine's disk, or the tree on it.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A snapshot's URI ends in its id.
pub fn id_of(snapshot_uri: &str) -> &str {
    snapshot_uri.rsplit('/').next().unwrap_or(snapshot_uri)
}

/// The URI of the snapshot, if the object is a manifest.
pub fn snapshot_of(object_uri: &str) -> Option<&str> {
    object_uri.strip_suffix(manifest::SUFFIX)
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}
