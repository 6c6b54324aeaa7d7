//! The work of one pull or import. It joins the cache whole and synced, or is dropped without a trace.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use rustix::fs::{CWD, RenameFlags};
use tempfile::TempDir;

use crate::{
    cache::{Cache, ImageRecord, Item, Shelf, read_record, tag_key, write_record},
    digest::Digest,
    error::{Blame, Error, Result},
    layer,
    limits::{self, Budget},
    manifest::{Config, Manifest},
    reference::Reference,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// A registry, or a cluster's storage.
    Elsewhere,
    /// An archive, so this will be the only copy.
    Archive,
}

pub struct Staging {
    cache: Cache,
    source: Source,
    directory: TempDir,
    pub budget: Budget,
    /// What the finished images refer to. An archive may hold much else.
    wanted: Mutex<HashSet<Item>>,
}

/// How many layers to unpack at once.
pub fn parallelism() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(8)
}

impl Staging {
    pub fn new(cache: &Cache, source: Source) -> Result<Self> {
        let directory = TempDir::new_in(cache.tmp()).on_disk("write in", &cache.tmp())?;
        for shelf in Shelf::ALL.map(|shelf| shelf.within(directory.path())) {
            fs::create_dir(&shelf).on_disk("create", &shelf)?;
        }
        Ok(Self {
            cache: cache.clone(),
            source,
            budget: Budget::new(directory.path()),
            directory,
            wanted: Mutex::default(),
        })
    }

    /// Where a new item goes.
    pub fn staged(&self, shelf: Shelf, key: Digest) -> PathBuf {
        shelf.item(self.directory.path(), key)
    }

    /// A place for a file whose digest is not known yet.
    pub fn scratch_file(&self) -> PathBuf {
        self.directory.path().join("incoming")
    }

    /// Keeps a trim from removing the item, if it is in the cache now or comes to be.
    fn claim(&self, item: Item) {
        self.cache.claims.lock().entry(self.directory.path().into()).or_default().insert(item);
    }

    fn locate(&self, shelf: Shelf, key: Digest) -> PathBuf {
        self.claim((shelf, key));
        let staged = self.staged(shelf, key);
        if staged.exists() { staged } else { shelf.item(&self.cache.root, key) }
    }

    pub fn blob(&self, digest: Digest) -> PathBuf {
        self.locate(Shelf::Blobs, digest)
    }

    pub fn layer(&self, key: Digest) -> PathBuf {
        self.locate(Shelf::Layers, key)
    }

    fn want(&self, shelf: Shelf, key: Digest) {
        self.claim((shelf, key));
        self.wanted.lock().insert((shelf, key));
    }

    pub fn add_document(&self, bytes: &[u8]) -> Result<Digest> {
        let digest = Digest::of(bytes);
        let path = self.staged(Shelf::Blobs, digest);
        fs::write(&path, bytes).on_disk("write", &path)?;
        Ok(digest)
    }

    pub fn read_document(&self, digest: Digest) -> Result<Vec<u8>> {
        let path = self.existing_blob(digest)?;
        if fs::metadata(&path).on_disk("read", &path)?.len() > limits::DOCUMENT_BYTES {
            let limit = limits::DOCUMENT_BYTES;
            return Err(Error::Invalid(format!("document {digest} is over the limit of {limit} bytes")));
        }
        fs::read(&path).on_disk("read", &path)
    }

    fn existing_blob(&self, digest: Digest) -> Result<PathBuf> {
        let path = self.blob(digest);
        if path.exists() { Ok(path) } else { Err(Error::Invalid(format!("blob {digest} is missing"))) }
    }

    /// Unpacks a verified blob, unless that was done before, and returns its diff id.
    pub fn unpack(&self, blob: Digest) -> Result<Digest> {
        let path = self.existing_blob(blob)?;
        if let Some(diff_id) = read_record(&self.locate(Shelf::DiffIds, blob))?
            && self.layer(diff_id).exists()
        {
            return Ok(diff_id);
        }
        let diff_id =
            self.add_layer(|directory| layer::unpack((blob, &path), directory, None, &self.budget))?;
        write_record(&self.staged(Shelf::DiffIds, blob), &diff_id)?;
        Ok(diff_id)
    }

    pub fn ensure_layer(&self, key: Digest, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if !self.layer(key).exists() {
            self.add_layer(|directory| fill(directory).map(|()| key))?;
        }
        self.want(Shelf::Layers, key);
        Ok(())
    }

    /// `fill` gets an empty directory and returns its key.
    fn add_layer(&self, fill: impl FnOnce(&Path) -> Result<Digest>) -> Result<Digest> {
        let draft = TempDir::new_in(&self.directory).on_disk("write in", self.directory.path())?;
        let key = fill(draft.path())?;
        if !self.layer(key).exists() {
            move_item(draft.path(), &self.staged(Shelf::Layers, key), RenameFlags::empty())?;
        }
        Ok(key)
    }

    /// Checks and stacks an image's layers. `digests` lead from the one that names it, through any
    /// indexes, to its manifest; each will find the image.
    pub fn add_image(&self, digests: &[Digest], manifest: &Manifest, config: Config) -> Result<ImageRecord> {
        let mut layers = Vec::new();
        for (layer, &diff_id) in manifest.layers.iter().zip(&config.diff_ids) {
            diff_id
                .verify(self.unpack(layer.digest)?, format_args!("the content of layer {}", layer.digest))?;
            layers.push((layer.digest, diff_id));
            self.want(Shelf::Blobs, layer.digest);
            self.want(Shelf::DiffIds, layer.digest);
            self.want(Shelf::Layers, diff_id);
        }
        self.want(Shelf::Blobs, manifest.config.digest);
        let record = ImageRecord {
            digest: digests[0],
            layers: layer::compose(self, &layers)?,
            config: config.run,
            pulled: self.source == Source::Elsewhere,
        };
        for &digest in digests {
            write_record(&self.staged(Shelf::Images, digest), &ImageRecord { digest, ..record.clone() })?;
            self.want(Shelf::Images, digest);
            self.want(Shelf::Blobs, digest);
        }
        Ok(record)
    }

    pub fn add_tag(&self, reference: &Reference, digest: Digest) -> Result<()> {
        self.want(Shelf::Tags, tag_key(reference));
        write_record(&self.staged(Shelf::Tags, tag_key(reference)), &digest)
    }

    /// Syncs everything once, then moves it shelf by shelf, so a crash leaves no item without its parts.
    pub fn commit(&self) -> Result<()> {
        let root = &self.cache.root;
        rustix::fs::syncfs(File::open(root).on_disk("open", root)?).on_disk("sync", root)?;
        let wanted = self.wanted.lock();
        // An import's record replaces a pull's and never the reverse, or the only copy could be trimmed.
        let flags =
            if self.source == Source::Elsewhere { RenameFlags::NOREPLACE } else { RenameFlags::empty() };
        for shelf in Shelf::ALL {
            for &(_, key) in
                wanted.iter().filter(|(on, key)| *on == shelf && self.staged(shelf, *key).exists())
            {
                move_item(&self.staged(shelf, key), &shelf.item(root, key), flags)?;
            }
            self.cache.sync(shelf)?;
        }
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.cache.claims.lock().remove(self.directory.path());
    }
}

/// If a layer is there already, it is the same and may be mounted, so it stays.
fn move_item(from: &Path, to: &Path, flags: RenameFlags) -> Result<()> {
    match rustix::fs::renameat_with(CWD, from, CWD, to, flags).map_err(io::Error::from) {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::AlreadyExists) =>
        {
            Ok(())
        }
        other => other.on_disk("create", to),
    }
}
