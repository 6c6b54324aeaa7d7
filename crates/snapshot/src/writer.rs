//! Writing a snapshot. One that is dropped unfinished leaves nothing.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::node::{Secret, SnapshotRef};
use rustix::fs::Stat;
use tempfile::TempDir;
use tokio::time::Instant;

use crate::blocks::{BLOCK_BYTES, Blocks};
use crate::manifest::{PackRef, SUFFIX, Tree};
use crate::run::Run;
use crate::stamps::Unchanged;
use crate::vault::memory_name;
use crate::{Error, MEMORY, Manifest, Provenance, Snapshot, Stamps, TreeSummary, Vault, blocking, tree};

/// Sharing is worth a short wait for storage, and never a failed suspend.
const PATIENCE: Duration = Duration::from_secs(3);
const SMALL_PACK_BYTES: u64 = 8 << 20;
const MOST_SMALL_PACKS: usize = 12;

pub struct Writer {
    vault: Arc<Vault>,
    snapshot: SnapshotRef,
    manifest: Manifest,
    blocks: Blocks,
    /// With the new place of each of the previous snapshot's packs that is shared.
    unchanged: Option<(Unchanged, Vec<Option<u32>>)>,
    stamps: Option<Stamps>,
    memory: TempDir,
}

pub struct Written {
    pub manifest: Manifest,
    /// Every object that it needs, shared ones too.
    pub objects: Vec<String>,
    /// The URI and size of each of them that it added.
    pub new_objects: Vec<(String, u64)>,
    /// For the next snapshot of the same disk.
    pub stamps: Option<Stamps>,
}

impl Written {
    pub fn new_bytes(&self) -> u64 {
        self.new_objects.iter().map(|(_, bytes)| bytes).sum()
    }
}

impl Writer {
    /// `stamps` count only if they are those of `previous`.
    pub async fn create(
        vault: &Arc<Vault>,
        snapshot: SnapshotRef,
        provenance: Provenance,
        hash_key: Secret,
        golden: Option<&SnapshotRef>,
        previous: Option<&SnapshotRef>,
        stamps: Option<Stamps>,
    ) -> Result<Self, Error> {
        let (golden, previous) = tokio::join!(open_parent(vault, golden), open_parent(vault, previous));
        let deadline = Instant::now() + PATIENCE;
        let shared = worth_sharing(golden.as_ref(), previous.as_ref());
        let expected = shared.iter().map(|pack| pack.plain_bytes as usize / BLOCK_BYTES).sum();
        let mut blocks = Blocks::new(&snapshot.uri, vault.scratch()?, hash_key, expected)?;
        for pack in shared.into_iter().filter(|pack| !vault.is_damaged(&pack.uri)) {
            // What a pack that is out of reach or damaged holds is stored anew.
            let Some(sealed) = by(deadline, vault.sealed(&pack.uri)).await else { continue };
            let share = move || match blocks.share(&pack, &sealed) {
                Ok(()) | Err(Error::Damaged { .. }) => Ok(blocks),
                Err(error) => Err(error),
            };
            blocks = blocking(share).await?;
        }

        let vault = vault.clone();
        blocking(move || {
            let unchanged = match (previous, stamps) {
                (Some(previous), Some(stamps)) if stamps.snapshot_uri == previous.reference.uri => {
                    let place =
                        |old: &PackRef| Some(blocks.packs.iter().position(|it| it.uri == old.uri)? as u32);
                    Some((
                        stamps.index(vault.scratch()?)?,
                        previous.manifest.packs.iter().map(place).collect(),
                    ))
                }
                _ => None,
            };
            Ok(Self {
                manifest: Manifest { provenance, ..Default::default() },
                blocks,
                unchanged,
                stamps: Some(Stamps::new(vault.scratch()?, &snapshot.uri)?),
                memory: tempfile::tempdir_in(vault.scratch()?)?,
                snapshot,
                vault,
            })
        })
        .await
    }

    /// Where the runtime should write its image of memory, if the snapshot is to have one.
    pub fn memory_dir(&self) -> &Path {
        self.memory.path()
    }

    /// Blocks. Nothing may change the tree meanwhile.
    pub fn add_tree(&mut self, name: &str, root: BorrowedFd<'_>) -> Result<(), Error> {
        let mut listing =
            Listing { spool: BufWriter::new(tempfile::tempfile_in(self.vault.scratch()?)?), writer: self };
        let summary: TreeSummary = tree::pack(root, &mut listing)?;
        let spool = listing.spool.into_inner().map_err(io::Error::from)?;

        let mut tree = Tree { summary, listing_bytes: spool.metadata()?.len(), ..Default::default() };
        self.blocks.add_file(&spool, tree.listing_bytes, |run| run.write(&mut tree.listing))?;
        Run::write_end(&mut tree.listing)?;
        tree.packs = std::mem::take(&mut self.blocks.touched).into_iter().collect();
        self.manifest.trees.insert(name.to_owned(), tree);
        Ok(())
    }

    /// Blocks. Adds the memory, and returns once the snapshot is synced in the outbox.
    pub fn finish(mut self) -> Result<Written, Error> {
        // Memory starts a pack of its own, so that a wake from a cached image expands none of it.
        self.blocks.close_pack()?;
        let stamps = self.stamps.take();
        self.unchanged = None;
        let has_memory = self.memory_dir().read_dir()?.next().is_some();
        if has_memory {
            self.add_tree(MEMORY, File::open(self.memory_dir())?.as_fd())?;
            self.blocks.close_pack()?;
        }
        let Self { vault, snapshot, mut manifest, blocks, memory, .. } = self;
        let used = |pack: PackRef| if pack.live_bytes > 0 { pack } else { PackRef::default() };
        manifest.packs = blocks.packs.into_iter().map(used).collect();

        let (uri, mut file) =
            (format!("{}{SUFFIX}", snapshot.uri), tempfile::NamedTempFile::new_in(vault.scratch()?)?);
        file.write_all(&manifest.seal(&snapshot.key))?;
        let mut new = blocks.finished;
        new.push((uri.clone(), file.into_temp_path()));
        let new_objects = vault.post(new)?;
        if has_memory {
            // It is only a cache: the packs give the same image.
            let _ = vault.plain.insert(&memory_name(&snapshot.uri), &memory.keep());
        }

        let mut objects: Vec<_> = manifest.used_packs().map(|pack| pack.uri.clone()).chain([uri]).collect();
        objects.extend(manifest.provenance.base.iter().flat_map(|base| base.objects.clone()));
        objects.sort();
        objects.dedup();
        Ok(Written { manifest, objects, new_objects, stamps })
    }

    fn unchanged_runs(&mut self, stat: &Stat) -> io::Result<Option<Vec<Run>>> {
        let Some((unchanged, places)) = &mut self.unchanged else { return Ok(None) };
        let moved = |run: Run| Some(Run { pack: places[run.pack as usize]?, ..run });
        Ok(unchanged.runs(stat)?.and_then(|runs| runs.into_iter().map(moved).collect()))
    }
}

struct Listing<'a> {
    spool: BufWriter<File>,
    writer: &'a mut Writer,
}

impl Write for Listing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.spool.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.spool.flush()
    }
}

impl tree::Sink for Listing<'_> {
    fn add_contents(&mut self, file: &File, stat: &Stat) -> io::Result<u64> {
        let unchanged = self.writer.unchanged_runs(stat)?;
        let Writer { blocks, stamps, .. } = self.writer;
        let mut bytes = 0;
        let mut list = |run: &Run| {
            bytes += u64::from(run.length);
            stamps.as_mut().map_or(Ok(()), |stamps| stamps.add_run(run))?;
            run.write(&mut self.spool)
        };
        match unchanged {
            Some(runs) => runs.iter().try_for_each(|run| list(blocks.count(run)))?,
            None => blocks.add_file(file, stat.st_size as u64, list)?,
        }
        stamps.as_mut().map_or(Ok(()), |stamps| stamps.end_file(stat))?;
        Run::write_end(&mut self.spool).map(|()| bytes)
    }
}

async fn open_parent(vault: &Arc<Vault>, parent: Option<&SnapshotRef>) -> Option<Snapshot> {
    by(Instant::now() + PATIENCE, vault.open(parent?)).await
}

/// What is on the node is found at the first poll, even after the deadline.
async fn by<T>(deadline: Instant, fetch: impl Future<Output = Result<T, Error>>) -> Option<T> {
    tokio::time::timeout_at(deadline, fetch).await.ok()?.ok()
}

/// All of the golden's packs, which are kept anyway. Of the rest, leaving out those that are mostly dead
/// or are crumbs has their live blocks stored again, which bounds what a snapshot holds on to.
fn worth_sharing(golden: Option<&Snapshot>, previous: Option<&Snapshot>) -> Vec<PackRef> {
    let mut shared: Vec<_> = golden.iter().flat_map(|it| it.manifest.used_packs()).collect();
    let mut own: Vec<_> = (previous.iter().flat_map(|it| it.manifest.used_packs()))
        .filter(|pack| pack.live_bytes * 2 >= pack.plain_bytes && shared.iter().all(|it| it.uri != pack.uri))
        .collect();
    own.sort_by_key(|pack| Reverse(pack.plain_bytes));
    own.truncate(own.partition_point(|pack| pack.plain_bytes >= SMALL_PACK_BYTES) + MOST_SMALL_PACKS);
    shared.append(&mut own);
    shared.into_iter().cloned().collect()
}
