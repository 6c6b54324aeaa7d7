//! Stacks unpacked layers so that overlayfs shows what applying them one after another would give.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    io,
    path::{Path, PathBuf},
};

use rustix::fs::OFlags;

use super::{
    FILES, Guess, Layer, NOTES,
    stack::{Node, Reached, Stack},
    tree::Tree,
    unpack,
};
use crate::{
    archive::{Entry, Kind, Metadata},
    cache::write_record,
    digest::Digest,
    error::{Blame, Result},
    staging::Staging,
};

/// Overlayfs takes a directory's metadata from the top layer that has it, even if that layer only guessed.
/// For each layer, this maps such directories to the lower directory that has the real thing.
type Inherited = BTreeMap<PathBuf, PathBuf>;

struct Placed {
    key: Digest,
    files: PathBuf,
    inherited: Inherited,
}

/// Takes the blob digest and diff id of each layer, bottom first. Returns the keys of the directories to
/// mount, top first. The first is made here and holds only directories, to put their metadata right.
pub fn compose(staging: &Staging, layers: &[(Digest, Digest)]) -> Result<Vec<Digest>> {
    let mut chain = Digest::of("");
    let mut placed: Vec<Placed> = Vec::new();
    for &(blob, diff_id) in layers {
        chain = Digest::of(format!("{chain} {diff_id}"));
        let examine = |layer| inherit(layer, &placed).on_content(format_args!("layer {blob}"));
        let alone = Layer::open(&staging.layer(diff_id))?;
        let top = match examine(&alone)? {
            (inherited, Guesses::Held) => Placed { key: diff_id, files: alone.files.clone(), inherited },
            (_, Guesses::Failed) => {
                let key = own_key(chain, "stacked");
                staging.ensure_layer(key, |directory| {
                    let below: Vec<_> = placed.iter().map(|layer| layer.files.as_path()).collect();
                    unpack((blob, &staging.blob(blob)), directory, Some(&below), &staging.budget).map(drop)
                })?;
                let stacked = Layer::open(&staging.layer(key))?;
                Placed { key, inherited: examine(&stacked)?.0, files: stacked.files.clone() }
            }
        };
        placed.insert(0, top);
    }

    let stack = Stack::open(placed.iter().map(|layer| layer.files.as_path())).on_content("the layers")?;
    let mut keys = vec![own_key(chain, "directories")];
    keys.extend(stack.visible().on_content("the layers")?.into_iter().map(|layer| placed[layer].key));
    if layers.is_empty() {
        keys.push(own_key(chain, "empty"));
    }
    for &key in &keys {
        staging.ensure_layer(key, |directory| {
            let tree = Tree::create(&directory.join(FILES), None, &staging.budget);
            let notes = tree.and_then(|tree| restate_directories(tree, &stack, &placed));
            write_record(&directory.join(NOTES), &notes.on_content("the image's directories")?)
        })?;
    }
    // Overlayfs refuses a directory twice, and the upper of two copies covers all that the lower has.
    let mut seen = HashSet::new();
    keys.retain(|key| seen.insert(*key));
    Ok(keys)
}

/// A key that no diff id can equal: a tar archive is never this short and unpadded.
fn own_key(chain: Digest, role: &str) -> Digest {
    Digest::of(format!("{chain} {role}"))
}

enum Guesses {
    Held,
    Failed,
}

/// Compares what `layer` assumed with the layers that are really below it.
fn inherit(layer: &Layer, below: &[Placed]) -> io::Result<(Inherited, Guesses)> {
    let stack = Stack::open([&layer.files].into_iter().chain(below.iter().map(|l| &l.files)).map(|p| &**p))?;
    let mut inherited = Inherited::new();
    let mut held = !layer.links_below;
    for (path, &guess) in &layer.guesses {
        let candidates = match path.parent().map(|parent| stack.lookup(parent)).transpose()? {
            None => Vec::from_iter(0..=below.len()),
            Some((Node::Directory(layers), _)) => layers,
            Some(_) => continue,
        };
        let lower: Vec<_> = candidates.into_iter().filter(|&index| index > 0).collect();
        match (stack.child(&lower, path)?, guess) {
            (Node::Symlink { .. }, _) => held = false,
            (Node::Directory(layers), Guess::Parent | Guess::WhiteoutParent) => {
                inherited.insert(path.clone(), below[layers[0] - 1].source_of(path).into());
            }
            (_, Guess::WhiteoutParent) => held = false,
            _ => {}
        }
    }
    Ok((inherited, if held { Guesses::Held } else { Guesses::Failed }))
}

impl Placed {
    /// The lower directory that has the right metadata for one of this layer's directories.
    fn source_of(&self, directory: &Path) -> &Path {
        self.inherited.get(directory).unwrap_or(&self.files)
    }
}

/// Fills the top layer: the root, each directory that would show guessed metadata, and their parents.
fn restate_directories(mut tree: Tree, stack: &Stack, placed: &[Placed]) -> io::Result<super::Notes> {
    let guessed = placed.iter().flat_map(|layer| layer.inherited.keys());
    let paths: BTreeSet<&Path> = guessed.flat_map(|path| path.ancestors()).chain([Path::new("")]).collect();
    for path in paths {
        if let (Node::Directory(layers), Reached::Path) = stack.lookup(path)?
            && let Some(&top) = layers.first()
        {
            let source = Stack::open([placed[top].source_of(path)])?;
            let metadata = Metadata::read(source.open_in(0, path, OFlags::DIRECTORY)?)?;
            tree.add(&Entry { path: path.into(), kind: Kind::Directory, metadata }, &mut io::empty())?;
        }
    }
    tree.finish()
}
