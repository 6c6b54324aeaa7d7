//! The stored form of a suspended actor. `docs/snapshot-format.md` draws it.
//!
//! A snapshot is a directory of objects and a manifest that lists their sizes and checksums. The
//! manifest is written last, so a directory without one is not a snapshot.

mod manifest;
mod reader;
pub mod tree;
mod writer;

use std::io;
use std::path::{Path, PathBuf};

pub use manifest::{FORMAT_VERSION, Manifest, Provenance, TreeSummary};
pub use reader::{Snapshot, Snapshots};
pub use writer::Writer;

/// The sub-directory that holds the runtime's own image of memory.
const MEMORY: &str = "memory";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} is damaged: {how}", path.display())]
    Damaged { path: PathBuf, how: &'static str },
    #[error("{} has format version {version}, which is newer than this Hibernal; upgrade it", path.display())]
    TooNew { path: PathBuf, version: u32 },
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { path: path.to_owned(), cause }
}

fn tree_object(name: &str) -> String {
    format!("{name}.tree")
}

fn checksum(file: &std::fs::File) -> io::Result<Vec<u8>> {
    Ok(blake3::Hasher::new().update_reader(file)?.finalize().as_bytes().to_vec())
}
