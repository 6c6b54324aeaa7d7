//! A vault and a directory as its storage, driven as the server drives them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use hibernal_api::node::{Secret, SnapshotRef};
use hibernal_snapshot::tree::Target;
use hibernal_snapshot::{Error, Pin, Provenance, Snapshot, Stamps, Vault, Writer, Written};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::listing::walk;
use crate::scratch;

pub const TREE: &str = "volume.data";
pub const PAGES: &str = "pages.img";
pub const PAGE: usize = 4096;
pub const HASH_KEY: Secret = Secret([7; 32]);
pub const ROOMY: u64 = 1 << 40;

pub fn wait<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    RUNTIME.block_on(future)
}

/// Bytes that do not compress, and share no block with another seed's.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

pub fn files_under(root: &Path) -> BTreeSet<PathBuf> {
    walk(root).into_iter().filter(|(_, metadata)| metadata.is_file()).map(|(path, _)| path).collect()
}

pub fn bytes_under(root: &Path) -> u64 {
    files_under(root).iter().map(|file| fs::metadata(file).unwrap().len()).sum()
}

pub fn path_of(uri: &str) -> PathBuf {
    uri.strip_prefix("file://").unwrap().into()
}

pub fn provenance() -> Provenance {
    let images = vec!["app@sha256:00".into()];
    Provenance { runsc_digest: "r".into(), images, processes: 8, ..Default::default() }
}

pub struct Node {
    pub dir: TempDir,
    pub storage: Arc<TempDir>,
    pub vault: Arc<Vault>,
}

pub struct Taken {
    pub reference: SnapshotRef,
    pub written: Written,
}

/// What a new snapshot may share with.
#[derive(Default)]
pub struct Parents<'a> {
    pub golden: Option<&'a SnapshotRef>,
    pub previous: Option<&'a SnapshotRef>,
    pub stamps: Option<Stamps>,
}

pub struct Restored {
    pub tree: TempDir,
    pub stamps: Stamps,
    pub memory: Option<Pin>,
    pub snapshot: Snapshot,
}

impl Node {
    pub fn new(cache_bytes: u64) -> Self {
        Self::on(Arc::new(scratch()), cache_bytes)
    }

    /// Another node, which has only the storage in common with this one.
    pub fn cold(&self) -> Self {
        Self::on(self.storage.clone(), ROOMY)
    }

    fn on(storage: Arc<TempDir>, cache_bytes: u64) -> Self {
        let dir = scratch();
        Self { vault: Vault::new(dir.path(), cache_bytes).unwrap(), dir, storage }
    }

    pub fn restart(&mut self, cache_bytes: u64) {
        self.vault = Vault::new(self.dir.path(), cache_bytes).unwrap();
    }

    pub fn at(&self, path: &str) -> PathBuf {
        self.dir.path().join(path)
    }

    pub fn begin(&self, parents: Parents) -> (SnapshotRef, Writer) {
        let id = blake3::hash(&Secret::random().0).to_hex();
        let uri = format!("file://{}/atespaces/a/actors/b/snapshots/{id:.16}", self.storage.path().display());
        let reference = SnapshotRef { uri, key: Secret::random() };
        let Parents { golden, previous, stamps } = parents;
        let (new, hash_key) = (reference.clone(), HASH_KEY);
        let writer = Writer::create(&self.vault, new, provenance(), hash_key, golden, previous, stamps);
        (reference, wait(writer).unwrap())
    }

    /// Leaves the snapshot in the outbox.
    pub fn write(&self, tree: &Path, memory: Option<&[u8]>, parents: Parents) -> Taken {
        let (reference, mut writer) = self.begin(parents);
        writer.add_tree(TREE, File::open(tree).unwrap().as_fd()).unwrap();
        if let Some(pages) = memory {
            fs::write(writer.memory_dir().join(PAGES), pages).unwrap();
        }
        Taken { reference, written: writer.finish().unwrap() }
    }

    pub fn store(&self, tree: &Path, memory: Option<&[u8]>, parents: Parents) -> Taken {
        let taken = self.write(tree, memory, parents);
        self.upload(&taken).unwrap();
        taken
    }

    pub fn upload(&self, taken: &Taken) -> Result<(), Error> {
        wait(self.vault.upload(&taken.reference))
    }

    pub fn open(&self, taken: &Taken) -> Snapshot {
        wait(self.vault.open(&taken.reference)).unwrap()
    }

    /// Removes the objects of `old` that none of `kept` lists.
    pub fn release(&self, old: &Taken, kept: &[&Taken]) {
        for uri in &old.written.objects {
            if !kept.iter().any(|taken| taken.written.objects.contains(uri)) {
                wait(self.vault.remove(uri)).unwrap();
            }
        }
    }

    /// Only fetching may fail: what has been staged must unpack.
    pub fn restore(&self, reference: &SnapshotRef) -> Result<Restored, Error> {
        let snapshot = wait(self.vault.open(reference))?;
        let (staged, memory) = (wait(snapshot.stage(TREE))?.unwrap(), wait(snapshot.memory())?);
        let (tree, mut stamps) = (scratch(), snapshot.new_stamps().unwrap());
        staged.unpack(File::open(&tree).unwrap().as_fd(), Target::Empty, Some(&mut stamps)).unwrap();
        Ok(Restored { tree, stamps, memory, snapshot })
    }
}

impl Taken {
    pub fn as_previous(&self) -> Parents<'_> {
        Parents { previous: Some(&self.reference), ..Parents::default() }
    }
}

impl Restored {
    pub fn pages(&self) -> Vec<u8> {
        fs::read(self.memory.as_ref().unwrap().path().join(PAGES)).unwrap()
    }
}
