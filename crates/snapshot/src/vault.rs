//! Where a node's snapshot objects are, and their moves between those places.
//!
//! ```text
//! outbox/        not in storage yet, so the only copy: synced, and never evicted
//! cache/sealed/  copies of what is in storage, authenticated at each use
//! cache/plain/   expanded packs and images of memory: never synced, so emptied at each start
//! cache/tmp/     work in progress
//! ```
//!
//! Moving an object needs its lock, so an upload cannot land after the object's deletion. Only the node that
//! wrote an object ever uploads it, so once that one has forgotten it, any node may remove it from storage.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::{StreamExt, stream};
use hibernal_api::node::SnapshotRef;
use hibernal_api::weak_map::WeakMap;
use tempfile::{NamedTempFile, TempPath};
use tokio::sync::{Mutex, OwnedMutexGuard, Semaphore};

use crate::cache::{Cache, make_private};
use crate::manifest::{PackRef, SUFFIX};
use crate::{Error, Manifest, Originals, Pin, Snapshot, blocking, id_of, snapshot_of};

pub(crate) const OUTBOX: &str = "outbox";
/// For one snapshot. Each holds a pack in memory.
pub(crate) const TRANSFERS: usize = 4;
/// For the whole node, each way.
const MOST_TRANSFERS: usize = 8;
const SEALED_SHARE: u64 = 4;

/// The quickest form of a snapshot that the node has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Plain,
    Packed,
    Remote,
}

pub struct Vault {
    pub originals: Originals,
    scratch: PathBuf,
    pub(crate) plain: Cache,
    sealed: Cache,
    outbox: PathBuf,
    locks: WeakMap<String, Mutex<()>>,
    /// Packs whose only copy failed a check. A writer reads just a pack's table, and would not notice.
    damaged: parking_lot::Mutex<HashSet<String>>,
    uploads: Semaphore,
    expansions: Semaphore,
}

impl Vault {
    /// Blocks. What is in use may take the caches past `cache_bytes` for a while.
    pub fn new(dir: &Path, cache_bytes: u64) -> io::Result<Arc<Self>> {
        let [outbox, sealed, plain, scratch] =
            [OUTBOX, "cache/sealed", "cache/plain", "cache/tmp"].map(|it| dir.join(it));
        for stale in [&plain, &scratch].into_iter().filter(|dir| dir.exists()) {
            fs::remove_dir_all(stale)?;
        }
        for dir in [&outbox, &sealed, &plain, &scratch] {
            make_private(dir)?;
        }
        File::open(dir)?.sync_all()?;
        Ok(Arc::new(Self {
            sealed: Cache::open(sealed, &scratch, cache_bytes / SEALED_SHARE)?,
            plain: Cache::open(plain, &scratch, cache_bytes - cache_bytes / SEALED_SHARE)?,
            scratch,
            outbox,
            originals: Originals::new(dir),
            locks: WeakMap::default(),
            damaged: parking_lot::Mutex::default(),
            uploads: Semaphore::new(MOST_TRANSFERS),
            expansions: Semaphore::new(MOST_TRANSFERS),
        }))
    }

    /// Made again if the cache has been removed under the server.
    pub(crate) fn scratch(&self) -> io::Result<&Path> {
        make_private(&self.scratch).map(|()| &*self.scratch)
    }

    pub async fn open(self: &Arc<Self>, snapshot: &SnapshotRef) -> Result<Snapshot, Error> {
        let (uri, fetched) = (format!("{}{SUFFIX}", snapshot.uri), Arc::default());
        let (key, named) = (snapshot.key, uri.clone());
        let manifest =
            self.read(&uri, &fetched, move |object| Manifest::unseal(object, &key, &named)).await?;
        Ok(Snapshot {
            vault: self.clone(),
            reference: snapshot.clone(),
            manifest: Arc::new(manifest),
            fetched,
        })
    }

    /// Returns once every object of the snapshot is in storage. It may be repeated.
    pub async fn upload(self: &Arc<Self>, snapshot: &SnapshotRef) -> Result<(), Error> {
        let manifest = self.open(snapshot).await?.manifest;
        let packs = manifest.used_packs().map(|pack| (pack.uri.clone(), Some(pack.clone())));
        // Another node is about to rely on the golden snapshot beneath it too.
        let beneath = manifest.provenance.base.iter().flat_map(|base| base.objects.clone());
        let objects =
            packs.chain(beneath.chain([format!("{}{SUFFIX}", snapshot.uri)]).map(|uri| (uri, None)));
        let sends: Vec<_> = objects.map(|(uri, pack)| self.send(uri, pack)).collect();
        // After a failure those under way end by themselves, and the rest are not tried.
        let mut sends = stream::iter(sends).map(tokio::spawn).buffer_unordered(TRANSFERS);
        while let Some(sent) = sends.next().await {
            sent.map_err(io::Error::other)??;
        }
        Ok(())
    }

    /// Removes an object from storage and from the node. It may be repeated.
    pub async fn remove(self: &Arc<Self>, uri: &str) -> Result<(), Error> {
        self.forget(uri).await?;
        self.originals.storage.delete(uri).await
    }

    /// Removes it from the node alone. No upload of it is under way afterwards, or can begin.
    pub async fn forget(self: &Arc<Self>, uri: &str) -> Result<(), Error> {
        let name = local_name(uri);
        let _moving = self.lock(&name).await;
        let (vault, image) = (self.clone(), snapshot_of(uri).map(memory_name));
        blocking(move || {
            vault.sealed.remove(&name, true);
            image.iter().chain([&name]).for_each(|name| vault.plain.remove(name, true));
            Ok(remove_if_present(&vault.outbox.join(name))?)
        })
        .await
    }

    /// Blocks. What is being written must be younger than `grace`.
    pub fn keep_unsent(&self, uris: &[String], grace: Duration) -> io::Result<()> {
        let kept: HashSet<_> = uris.iter().map(|uri| self.outbox.join(local_name(uri))).collect();
        let files = fs::read_dir(&self.outbox)?.flatten().map(|entry| entry.path());
        let age = |file: &Path| file.metadata().ok()?.modified().ok()?.elapsed().ok();
        let mut stale = files.filter(|file| !kept.contains(file) && age(file).unwrap_or_default() >= grace);
        stale.try_for_each(|file| remove_if_present(&file))
    }

    pub fn presence(&self, snapshot_uri: &str) -> Presence {
        let manifest = local_name(&format!("{snapshot_uri}{SUFFIX}"));
        if self.plain.has(&memory_name(snapshot_uri)) {
            Presence::Plain
        } else if self.sealed.has(&manifest) || self.outbox.join(manifest).exists() {
            Presence::Packed
        } else {
            Presence::Remote
        }
    }

    /// Blocks. Drops the forms of a snapshot that are quicker than `to`, but nothing of `spared`.
    pub fn evict(&self, snapshot: &Snapshot, spared: Option<&Snapshot>, to: Presence) -> Result<(), Error> {
        if to == Presence::Plain || spared.is_some_and(|spared| spared.uri() == snapshot.uri()) {
            return Ok(());
        }
        let is_spared =
            |uri: &String| spared.is_some_and(|it| it.manifest.used_packs().any(|pack| pack.uri == *uri));
        let packs = snapshot.manifest.used_packs().map(|pack| pack.uri.clone()).filter(|uri| !is_spared(uri));
        let names: Vec<_> =
            packs.chain([format!("{}{SUFFIX}", snapshot.uri())]).map(|uri| local_name(&uri)).collect();
        if to == Presence::Remote && names.iter().any(|name| self.outbox.join(name).exists()) {
            return Err(Error::Unsent(snapshot.uri().into()));
        }
        self.plain.remove(&memory_name(snapshot.uri()), false);
        for name in names {
            self.plain.remove(&name, false);
            if to == Presence::Remote {
                self.sealed.remove(&name, false);
            }
        }
        Ok(())
    }

    /// Blocks. Brings the caches back within their bounds.
    pub fn trim(&self) {
        self.sealed.trim();
        self.plain.trim();
    }

    /// Blocks. For when the disk is full.
    pub fn drop_plain(&self) {
        self.plain.shrink_to(0);
    }

    /// Blocks. Moves new objects into the outbox, all or none, and returns their sizes once they are synced.
    pub(crate) fn post(&self, objects: Vec<(String, TempPath)>) -> io::Result<Vec<(String, u64)>> {
        let (mut posted, mut sizes) = (Vec::new(), Vec::new());
        for (uri, staged) in objects {
            let (file, path) = (File::open(&staged)?, self.outbox.join(local_name(&uri)));
            file.sync_all()?;
            sizes.push((uri, file.metadata()?.len()));
            staged.persist(&path)?;
            posted.push(TempPath::try_from_path(path)?);
        }
        File::open(&self.outbox)?.sync_all()?;
        posted.iter_mut().for_each(|path| path.disable_cleanup(true));
        Ok(sizes)
    }

    /// The object as it is stored, open, from wherever is nearest.
    pub(crate) async fn sealed(self: &Arc<Self>, uri: &str) -> Result<File, Error> {
        let name = local_name(uri);
        if let Some(file) = self.find(&name)? {
            return Ok(file);
        }
        let object = self.originals.storage.get(uri).await?;
        let vault = self.clone();
        blocking(move || Ok(File::open(vault.keep(&name, &object)?.path())?)).await
    }

    /// The pack's plain form.
    pub(crate) async fn expanded(
        self: &Arc<Self>,
        pack: &PackRef,
        fetched: &AtomicU64,
    ) -> Result<Pin, Error> {
        let name = local_name(&pack.uri);
        let _making = self.lock(&format!("{name}.plain")).await;
        if let Some(plain) = self.plain.get(&name) {
            return Ok(plain);
        }
        let _turn = self.expansions.acquire().await;
        let (vault, owned) = (self.clone(), pack.clone());
        let expand = move |object| {
            let file = NamedTempFile::new_in(vault.scratch()?)?;
            owned.expand(object, file.as_file())?;
            Ok(vault.plain.insert(&name, &file.into_temp_path().keep().map_err(io::Error::from)?)?)
        };
        self.read(&pack.uri, fetched, expand).await.inspect_err(|error| self.note_damage(error))
    }

    pub(crate) fn is_damaged(&self, uri: &str) -> bool {
        self.damaged.lock().contains(uri)
    }

    fn note_damage(&self, error: &Error) {
        if let Error::Damaged { uri, .. } | Error::TooNew { uri, .. } = error {
            self.damaged.lock().insert(uri.clone());
        }
    }

    pub(crate) async fn lock(&self, name: &str) -> OwnedMutexGuard<()> {
        self.locks.get_or(name.to_owned(), Mutex::default).lock_owned().await
    }

    /// Gives the object to `decode`, which blocks. A damaged copy in the cache is replaced from storage.
    async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        uri: &str,
        fetched: &AtomicU64,
        decode: impl FnOnce(Vec<u8>) -> Result<T, Error> + Clone + Send + 'static,
    ) -> Result<T, Error> {
        let name = local_name(uri);
        if let Some(file) = self.find(&name)? {
            let decode = decode.clone();
            match blocking(move || decode(read_all(file)?)).await {
                Err(Error::Damaged { .. } | Error::TooNew { .. }) if !self.outbox.join(&name).exists() => {
                    self.sealed.remove(&name, true)
                }
                decoded => return decoded,
            }
        }
        let object = self.originals.storage.get(uri).await?;
        fetched.fetch_add(object.len() as u64, Ordering::Relaxed);
        let vault = self.clone();
        blocking(move || {
            vault.keep(&name, &object)?;
            decode(object).inspect_err(|_| vault.sealed.remove(&name, true))
        })
        .await
    }

    /// The outbox first: an upload moves an object from there to the cache, and never back.
    fn find(&self, name: &str) -> io::Result<Option<File>> {
        match File::open(self.outbox.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Ok(self.sealed.get(name).and_then(|pin| File::open(pin.path()).ok()))
            }
            opened => opened.map(Some),
        }
    }

    fn keep(&self, name: &str, object: &[u8]) -> io::Result<Pin> {
        let mut file = NamedTempFile::new_in(self.scratch()?)?;
        file.write_all(object)?;
        self.sealed.insert(name, &file.into_temp_path().keep()?)
    }

    fn send(
        self: &Arc<Self>,
        uri: String,
        pack: Option<PackRef>,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let vault = self.clone();
        async move {
            let name = local_name(&uri);
            let (_moving, path) = (vault.lock(&name).await, vault.outbox.join(&name));
            if !path.exists() {
                // It was sent with an earlier snapshot, unless the outbox has been lost.
                return if vault.sealed.has(&name) {
                    Ok(())
                } else {
                    vault.originals.storage.size(&uri).await.map(drop)
                };
            }
            let _turn = vault.uploads.acquire().await;
            let file = File::open(&path)?;
            let object = blocking(move || {
                let object = read_all(file)?;
                pack.map_or(Ok(()), |pack| pack.check(&object)).map(|()| object)
            });
            vault
                .originals
                .storage
                .put(&uri, object.await.inspect_err(|error| vault.note_damage(error))?)
                .await?;
            let cache = vault.clone();
            blocking(move || Ok(cache.sealed.insert(&name, &path).map(drop)?)).await
        }
    }
}

fn remove_if_present(file: &Path) -> io::Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

fn read_all(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    io::Read::read_to_end(&mut file, &mut bytes).map(|_| bytes)
}

/// `ID.manifest` or `ID.pack-N`.
pub(crate) fn local_name(object_uri: &str) -> String {
    let (snapshot, object) = object_uri.rsplit_once('/').unwrap_or_default();
    format!("{}.{object}", id_of(snapshot))
}

pub(crate) fn memory_name(snapshot_uri: &str) -> String {
    format!("{}.memory", id_of(snapshot_uri))
}
