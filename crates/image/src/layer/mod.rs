//! Turns layers into overlayfs lower directories.
//!
//! A layer is unpacked alone, so that layers go in parallel and images share them, and its `Notes` say
//! what that took for granted about the layers below. `compose` checks the notes against each image. The
//! rare layer that guessed wrong is unpacked again on top of its own lower layers.

mod compose;
mod holes;
mod metadata;
mod stack;
mod tree;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::File,
    io::{self, BufReader},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

pub use self::compose::compose;
use self::tree::Tree;
use crate::{
    archive::{Kind, Reader},
    cache::{read_record, write_record},
    digest::{Digest, Hasher},
    error::{Blame, Result, malformed},
    limits::{self, Budget},
    stream::{BUFFER_BYTES, Inflated, for_each_chunk},
};

/// The lower directory itself, within a layer's directory.
pub const FILES: &str = "fs";
const NOTES: &str = "notes";

#[derive(Default, Serialize, Deserialize)]
struct Notes {
    /// Directories that were needed before any entry described them.
    guesses: Vec<(OsString, Guess)>,
    /// A hard link's target is not in this layer, so the link was left out.
    links_below: bool,
}

/// What was assumed of a path in the layers below.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Guess {
    /// It is no symlink. A later entry gave the directory its metadata.
    DescribedLate,
    /// It is no symlink; if it is a directory, its metadata stands.
    Parent,
    /// It is a directory, and its metadata stands. It is here only to hold whiteouts.
    WhiteoutParent,
}

/// A layer on disk.
struct Layer {
    files: PathBuf,
    guesses: BTreeMap<PathBuf, Guess>,
    links_below: bool,
}

impl Layer {
    fn open(directory: &Path) -> Result<Self> {
        let path = directory.join(NOTES);
        let notes: Notes = read_record(&path)?.ok_or(io::ErrorKind::NotFound).on_disk("read", &path)?;
        Ok(Self {
            files: directory.join(FILES),
            guesses: notes.guesses.into_iter().map(|(path, guess)| (path.into(), guess)).collect(),
            links_below: notes.links_below,
        })
    }
}

/// Unpacks a blob into an empty directory and returns its diff id. `below` has the lower directories
/// under it, top first, if they are known.
pub fn unpack(
    (digest, blob): (Digest, &Path),
    directory: &Path,
    below: Option<&[&Path]>,
    budget: &Budget,
) -> Result<Digest> {
    let file = File::open(blob).on_disk("open", blob)?;
    let files = directory.join(FILES);
    let tree = Tree::create(&files, below, budget).on_disk("create", &files)?;
    let (notes, diff_id) = extract(file, tree, budget).on_content(format_args!("layer {digest}"))?;
    write_record(&directory.join(NOTES), &notes)?;
    Ok(diff_id.unwrap_or(digest))
}

/// Gives no diff id for a plain blob, whose own digest is that.
fn extract(blob: File, mut tree: Tree, budget: &Budget) -> io::Result<(Notes, Option<Digest>)> {
    let largest_file = limits::inflated_bytes(blob.metadata()?.len());
    let mut inflated = Inflated::new(blob)?;
    inflated.hasher = inflated.is_compressed().then(Hasher::default);
    let mut input = BufReader::with_capacity(BUFFER_BYTES, inflated);
    let mut reader = Reader::new(&mut input);
    while let Some(entry) = reader.next_entry()? {
        let in_entry = |error: io::Error| io::Error::new(error.kind(), format!("{:?}: {error}", entry.path));
        if let Kind::File { extents, .. } = &entry.kind {
            let stored: u64 = extents.iter().map(|extent| extent.length).sum();
            if stored > largest_file {
                return Err(in_entry(malformed(format!(
                    "it is over this layer's limit of {largest_file} bytes"
                ))));
            }
        }
        budget.spend_entry()?;
        tree.add(&entry, reader.contents()).map_err(in_entry)?;
    }
    // The diff id covers what follows the last entry too.
    while let trailer @ 1.. = io::BufRead::fill_buf(&mut input)?.len() as u64 {
        budget.spend_bytes(trailer)?;
        for_each_chunk(&mut input, trailer, |_| Ok(()))?;
    }
    Ok((tree.finish()?, input.get_ref().hasher.as_ref().map(Hasher::digest)))
}
