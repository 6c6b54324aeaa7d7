//! Snapshots: their stored form, and its way to and from storage. `docs/snapshot-format.md` draws it.
//!
//! A snapshot is a few directory trees, memory being one. The `writer` cuts their files into blocks,
//! finds most in earlier snapshots' packs, and seals the rest into new `pack`s; a `manifest` ties them
//! together. New objects wait in the outbox until they are in storage, and then become `cache`.

mod blocks;
mod cache;
mod cipher;
mod manifest;
mod originals;
mod pack;
mod reader;
mod run;
mod stamps;
mod table;
mod transplant;
pub mod tree;
mod vault;
pub mod view;
mod writer;

pub use cache::Pin;
pub use hibernal_storage::Error;
use hibernal_storage::blocking;
pub use manifest::{Base, FORMAT_VERSION, Manifest, Provenance, TreeSummary};
pub use originals::Originals;
pub use reader::{Snapshot, StagedTree};
pub use stamps::Stamps;
pub use transplant::Transplant;
pub use vault::{Presence, Vault};
pub use writer::{Writer, Written};

/// The tree that holds the runtime's own image of memory.
const MEMORY: &str = "memory";

/// A snapshot's URI ends in its id.
pub fn id_of(snapshot_uri: &str) -> &str {
    snapshot_uri.rsplit('/').next().unwrap_or(snapshot_uri)
}

/// The URI of the snapshot, if the object is a manifest.
pub fn snapshot_of(object_uri: &str) -> Option<&str> {
    object_uri.strip_suffix(manifest::SUFFIX)
}
