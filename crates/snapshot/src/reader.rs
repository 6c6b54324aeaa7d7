//! Restoring a snapshot's trees. Every pack is authenticated whole before any of it is used.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::{StreamExt, TryStreamExt, stream};
use hibernal_api::node::SnapshotRef;

use crate::manifest::{SUFFIX, Tree};
use crate::run::Run;
use crate::tree::{self, Target};
use crate::vault::{TRANSFERS, memory_name};
use crate::{Base, Error, MEMORY, Manifest, Pin, Stamps, Vault, blocking};

const MOST_OPEN_PACKS: usize = 32;

#[derive(Clone)]
pub struct Snapshot {
    pub(crate) vault: Arc<Vault>,
    pub(crate) reference: SnapshotRef,
    pub(crate) manifest: Arc<Manifest>,
    pub(crate) fetched: Arc<AtomicU64>,
}

impl Snapshot {
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn uri(&self) -> &str {
        &self.reference.uri
    }

    /// What has had to come from storage since it was opened.
    pub fn fetched_bytes(&self) -> u64 {
        self.fetched.load(Ordering::Relaxed)
    }

    /// For snapshots that are to lie over these trees of it.
    pub fn as_base(&self, trees: &[String]) -> Base {
        let places =
            trees.iter().filter_map(|name| self.manifest.trees.get(name)).flat_map(|tree| &tree.packs);
        let packs = places.map(|place| self.manifest.packs[*place as usize].uri.clone());
        let SnapshotRef { uri, key } = &self.reference;
        Base {
            uri: uri.clone(),
            key: key.0.into(),
            objects: packs.chain([format!("{uri}{SUFFIX}")]).collect(),
        }
    }

    /// To be filled by [`StagedTree::unpack`].
    pub fn new_stamps(&self) -> io::Result<Stamps> {
        Stamps::new(self.vault.scratch()?, self.uri())
    }

    /// Fetches and expands whatever the tree needs. `None` if the snapshot has no such tree.
    pub async fn stage(&self, name: &str) -> Result<Option<StagedTree>, Error> {
        let Some(tree) = self.manifest.trees.get(name) else { return Ok(None) };
        let expansions = tree.packs.iter().map(|&place| async move {
            Ok::<_, Error>((
                place,
                self.vault.expanded(&self.manifest.packs[place as usize], &self.fetched).await?,
            ))
        });
        let packs =
            stream::iter(expansions.collect::<Vec<_>>()).buffer_unordered(TRANSFERS).try_collect().await?;
        Ok(Some(StagedTree { vault: self.vault.clone(), tree: tree.clone(), packs }))
    }

    /// A directory with the runtime's image of memory, if the snapshot has one.
    pub async fn memory(&self) -> Result<Option<Pin>, Error> {
        let name = memory_name(self.uri());
        let _making = self.vault.lock(&name).await;
        if let Some(image) = self.vault.plain.get(&name) {
            return Ok(Some(image));
        }
        let Some(staged) = self.stage(MEMORY).await? else { return Ok(None) };
        blocking(move || {
            let dir = tempfile::tempdir_in(staged.vault.scratch()?)?;
            staged.unpack(File::open(&dir)?.as_fd(), Target::Empty, None)?;
            Ok(Some(staged.vault.plain.insert(&name, &dir.keep())?))
        })
        .await
    }
}

/// A tree whose packs are all at hand in their plain form.
pub struct StagedTree {
    pub(crate) vault: Arc<Vault>,
    tree: Tree,
    pub(crate) packs: HashMap<u32, Pin>,
}

impl StagedTree {
    /// Blocks.
    pub fn unpack(
        &self,
        root: BorrowedFd<'_>,
        target: Target,
        stamps: Option<&mut Stamps>,
    ) -> Result<(), Error> {
        let (listing, packs) = (self.listing()?, self.packs());
        Ok(tree::unpack(&mut Contents { listing, packs, stamps }, root, target)?)
    }

    /// Blocks.
    pub(crate) fn listing(&self) -> io::Result<BufReader<File>> {
        let mut listing = tempfile::tempfile_in(self.vault.scratch()?)?;
        self.packs().copy_runs(&mut &self.tree.listing[..], &listing, self.tree.listing_bytes, None)?;
        listing.rewind()?;
        Ok(BufReader::with_capacity(1 << 16, listing))
    }

    fn packs(&self) -> Packs<'_> {
        Packs { pins: &self.packs, open: HashMap::new() }
    }
}

struct Packs<'a> {
    pins: &'a HashMap<u32, Pin>,
    open: HashMap<u32, File>,
}

impl Packs<'_> {
    fn copy_runs(
        &mut self,
        runs: &mut impl Read,
        mut file: &File,
        size: u64,
        mut stamps: Option<&mut Stamps>,
    ) -> io::Result<()> {
        let mut end = 0;
        while let Some(run) = Run::read(runs)? {
            if run.file_offset < end || run.file_offset.saturating_add(run.length.into()) > size {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidData,
                    "a run is out of order, or outside its file",
                ));
            }
            if run.file_offset != end {
                file.seek(SeekFrom::Start(run.file_offset))?;
            }
            let (mut pack, length) = (self.open(run.pack)?, u64::from(run.length));
            pack.seek(SeekFrom::Start(run.pack_offset.into()))?;
            // Within one file system the kernel copies, or shares the extents.
            if io::copy(&mut pack.take(length), &mut file)? != length {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            stamps.as_mut().map_or(Ok(()), |stamps| stamps.add_run(&run))?;
            end = run.file_offset + length;
        }
        if end == size { Ok(()) } else { file.set_len(size) }
    }

    fn open(&mut self, place: u32) -> io::Result<&File> {
        if self.open.len() > MOST_OPEN_PACKS {
            self.open.clear();
        }
        Ok(match self.open.entry(place) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(closed) => {
                closed.insert(File::open(self.pins.get(&place).ok_or(io::ErrorKind::InvalidData)?.path())?)
            }
        })
    }
}

struct Contents<'a> {
    listing: BufReader<File>,
    packs: Packs<'a>,
    stamps: Option<&'a mut Stamps>,
}

impl Read for Contents<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.listing.read(buffer)
    }
}

impl tree::Source for Contents<'_> {
    fn fill(&mut self, file: &File, size: u64, finish: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        self.packs.copy_runs(&mut self.listing, file, size, self.stamps.as_deref_mut())?;
        finish()?;
        self.stamps.as_mut().map_or(Ok(()), |stamps| stamps.end_file(&rustix::fs::fstat(file)?))
    }
}

#[cfg(test)]
mod fuzz;
