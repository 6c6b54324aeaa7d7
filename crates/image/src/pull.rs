//! Pulls: each runs in a task of its own, and any number of callers watch it.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard, Semaphore, watch};

use crate::{
    Options, Progress,
    cache::{Cache, ImageRecord, Shelf},
    digest::Digest,
    error::{Blame, Error, Result},
    limits,
    manifest::{self, Config, Descriptor, Document, Manifest},
    reference::Reference,
    registry::Repository,
    shared::Shared,
    staging::{Source, Staging, parallelism},
};

const DOWNLOADS_AT_ONCE: usize = 4;
/// Ends a pull from a server that sends just enough never to stall.
const DEADLINE: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Default)]
struct Status {
    progress: Progress,
    outcome: Option<Result<ImageRecord>>,
}

pub struct Puller {
    cache: Cache,
    options: Options,
    running: Mutex<HashMap<String, watch::Receiver<Status>>>,
    /// Pulls under different names take turns at an image, and pulls of different images at a blob.
    image_turns: Turns,
    blob_turns: Turns,
}

impl Puller {
    pub fn new(cache: Cache, options: Options) -> Self {
        Self {
            cache,
            options,
            running: Mutex::default(),
            image_turns: Turns::default(),
            blob_turns: Turns::default(),
        }
    }

    pub async fn pull(
        self: &Arc<Self>,
        reference: &Reference,
        shared: Option<&Shared>,
        progress: impl Fn(Progress),
    ) -> Result<ImageRecord> {
        let mut watcher = self.start_or_join(reference, shared);
        loop {
            let status = watcher.borrow_and_update().clone();
            progress(status.progress);
            if let Some(outcome) = status.outcome {
                return outcome.map_err(|error| error.during(format_args!("cannot pull {reference}")));
            }
            watcher.changed().await.map_err(|_| interrupted())?;
        }
    }

    /// The manifest or index that the reference names.
    pub async fn top_in_registry(&self, reference: &Reference) -> Result<(Repository, Vec<u8>)> {
        let repository = Repository::connect(reference, &self.options).await?;
        let top = repository.manifest(&reference.version(), reference.digest).await?;
        Ok((repository, top))
    }

    fn start_or_join(
        self: &Arc<Self>,
        reference: &Reference,
        shared: Option<&Shared>,
    ) -> watch::Receiver<Status> {
        let mut running = self.running.lock();
        running.retain(|_, watcher| watcher.has_changed().is_ok() && watcher.borrow().outcome.is_none());
        let start = || {
            let (status, watcher) = watch::channel(Status::default());
            let (puller, reference, shared) = (self.clone(), reference.clone(), shared.cloned());
            tokio::spawn(async move {
                let outcome = puller.run(&reference, shared, &status).await;
                if let Err(error) = &outcome {
                    tracing::warn!(%reference, %error, "pull failed");
                }
                status.send_modify(|status| status.outcome = Some(outcome));
            });
            watcher
        };
        running.entry(reference.to_string()).or_insert_with(start).clone()
    }

    async fn run(
        &self,
        reference: &Reference,
        shared: Option<Shared>,
        status: &watch::Sender<Status>,
    ) -> Result<ImageRecord> {
        let (origin, top) = match (shared, reference.digest) {
            (Some(shared), Some(digest)) if shared.has(digest).await? => {
                let top = shared.document(digest).await?;
                (Origin::Storage(shared), top)
            }
            _ => {
                let (repository, top) = self.top_in_registry(reference).await?;
                (Origin::Registry(Box::new(repository)), top)
            }
        };
        let _turn = self.image_turns.take(Digest::of(&top)).await;
        if let Some(record) = self.cache.find_digest(Digest::of(&top))? {
            return Ok(record);
        }
        let pull = Pull {
            puller: self,
            origin,
            staging: Arc::new(Staging::new(&self.cache, Source::Elsewhere)?),
            status,
            downloads: Semaphore::new(DOWNLOADS_AT_ONCE),
            unpackers: Arc::new(Semaphore::new(parallelism())),
            partials: Mutex::default(),
        };
        let outcome = tokio::time::timeout(DEADLINE, pull.run(top)).await.unwrap_or_else(|_| {
            Err(Error::Unavailable(format!("it is not done after {} hours", DEADLINE.as_secs() / 3600)))
        });
        pull.clean_up(&outcome).await;
        outcome
    }
}

enum Origin {
    Registry(Box<Repository>),
    Storage(Shared),
}

struct Pull<'a> {
    puller: &'a Puller,
    origin: Origin,
    staging: Arc<Staging>,
    status: &'a watch::Sender<Status>,
    downloads: Semaphore,
    unpackers: Arc<Semaphore>,
    partials: Mutex<Vec<(Digest, PathBuf)>>,
}

impl Pull<'_> {
    async fn run(&self, top: Vec<u8>) -> Result<ImageRecord> {
        let (digests, manifest) = self.descend(top).await?;
        let mut seen = HashSet::new();
        let layers: Vec<_> = manifest.layers.iter().filter(|layer| seen.insert(layer.digest)).collect();
        let total_bytes = manifest.config.size + layers.iter().map(|layer| layer.size).sum::<u64>();
        self.status.send_modify(|status| status.progress.total_bytes = total_bytes);

        self.fetch(&manifest.config).await?;
        let config = Config::parse(&self.staging.read_document(manifest.config.digest)?, &manifest)?;
        let layers: Vec<_> = layers.into_iter().map(|layer| self.fetch_and_unpack(layer)).collect();
        try_join_all(layers).await?;
        self.on_thread(move |staging| {
            let record = staging.add_image(&digests, &manifest, config)?;
            staging.commit().map(|()| record)
        })
        .await
    }

    async fn descend(&self, mut document: Vec<u8>) -> Result<(Vec<Digest>, Manifest)> {
        let mut digests = Vec::new();
        for _ in 0..=limits::INDEX_DEPTH {
            digests.push(self.staging.add_document(&document)?);
            let digest = match Document::parse(&document)? {
                Document::Index(entries) => manifest::choose(&entries)?.digest,
                Document::Manifest(manifest) => return Ok((digests, manifest)),
            };
            document = match &self.origin {
                Origin::Registry(repository) => {
                    repository.manifest(&digest.to_string(), Some(digest)).await?
                }
                Origin::Storage(shared) => shared.document(digest).await?,
            };
        }
        Err(manifest::nested_too_deeply())
    }

    async fn fetch_and_unpack(&self, layer: &Descriptor) -> Result<()> {
        self.fetch(layer).await?;
        let digest = layer.digest;
        self.on_thread(move |staging| staging.unpack(digest).map(drop)).await
    }

    async fn fetch(&self, blob: &Descriptor) -> Result<()> {
        let counted = Mutex::new(0);
        let report = |held: u64| {
            let before = std::mem::replace(&mut *counted.lock(), held);
            self.status.send_modify(|status| {
                status.progress.done_bytes = status.progress.done_bytes - before + held
            });
        };
        let _slot = self.downloads.acquire().await.map_err(|_| interrupted())?;
        let _turn = self.puller.blob_turns.take(blob.digest).await;
        if !self.staging.blob(blob.digest).exists() {
            let staged = self.staging.staged(Shelf::Blobs, blob.digest);
            match &self.origin {
                Origin::Registry(repository) => self.download(repository, blob, &staged, &report).await?,
                Origin::Storage(shared) => shared.blob(blob.digest, &staged, &report).await?,
            }
        }
        report(blob.size);
        Ok(())
    }

    async fn download(
        &self,
        from: &Repository,
        blob: &Descriptor,
        staged: &Path,
        report: &(dyn Fn(u64) + Sync),
    ) -> Result<()> {
        // With the size in its name, a manifest that overstates it cannot extend another pull's copy.
        let partial = self.puller.cache.partial().join(format!("{}-{}", blob.digest.hex(), blob.size));
        self.partials.lock().push((blob.digest, partial.clone()));
        from.blob(blob, &partial, report).await?;
        // The download keeps its place until the image is whole, in case another blob fails.
        fs::hard_link(&partial, staged).on_disk("create", staged)
    }

    async fn on_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Staging) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.unpackers.clone().acquire_owned().await.map_err(|_| interrupted())?;
        let staging = self.staging.clone();
        let task = tokio::task::spawn_blocking(move || {
            let outcome = work(&staging);
            drop((staging, permit));
            outcome
        });
        task.await.map_err(|_| interrupted())?
    }

    /// Waits for the threads, so that nothing is left by the time that callers hear of a failure.
    async fn clean_up(self, outcome: &Result<ImageRecord>) {
        self.staging.budget.cancel();
        let _idle = self.unpackers.acquire_many(parallelism() as u32).await;
        if matches!(outcome, Ok(_) | Err(Error::Invalid(_)))
            || outcome.as_ref().is_err_and(Error::is_lack_of_room)
        {
            for (digest, partial) in self.partials.into_inner() {
                let _turn = self.puller.blob_turns.take(digest).await;
                let _ = tokio::fs::remove_file(partial).await;
            }
        }
        let staging = self.staging;
        let _ = tokio::task::spawn_blocking(move || drop(staging)).await;
    }
}

fn interrupted() -> Error {
    Error::Unavailable("the pull was interrupted: try again".into())
}

/// A lock for each digest.
#[derive(Default)]
struct Turns(Mutex<HashMap<Digest, Weak<AsyncMutex<()>>>>);

impl Turns {
    async fn take(&self, digest: Digest) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(&digest).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(digest, Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
