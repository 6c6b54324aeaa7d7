//! Pulls, imports, verifies and unpacks OCI images.
//!
//! `pull` and `import` each fill a `staging` directory, where `layer` unpacks the blobs. The result is
//! synced and only then moved into the `cache`, so whatever is there is whole. In a cluster,
//! imported images are also `shared` through storage.

mod archive;
mod backup;
mod cache;
mod check;
mod digest;
mod error;
mod import;
mod layer;
mod limits;
mod manifest;
mod outline;
mod pull;
mod reference;
mod registry;
mod room;
mod shared;
mod staging;
mod stream;
mod trim;

use std::{
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use hibernal_storage::Depot;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use crate::{
    backup::{BackedUp, back_up, restore},
    error::Error,
    registry::download,
};
use crate::{
    cache::{Cache, tag_key},
    pull::Puller,
    reference::Reference,
    shared::Shared,
    trim::Trimmer,
};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The directory that holds Docker's `config.json`. Without one, pulls are anonymous.
    pub docker_config: Option<PathBuf>,
    /// Each `host` or `host:port` that may use plain HTTP or any certificate, as loopback always may.
    pub insecure_registries: Vec<String>,
}

/// Compressed bytes of a pull. Both are zero until the manifest has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub done_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    /// `name@sha256:...`
    pub reference: String,
    /// Overlayfs lower directories: top first, distinct, and at least two, so they mount with no upper
    /// directory. The first has the owner and mode of the image's `/`, which an upper directory must copy.
    pub layers: Vec<PathBuf>,
    pub config: RunConfig,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunConfig {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub env: Vec<String>,
    pub user: String,
    pub working_dir: String,
    /// TCP only, ascending.
    pub exposed_ports: Vec<u16>,
}

/// The images on this machine. One process at a time may have a directory open.
#[derive(Clone)]
pub struct ImageStore {
    cache: Cache,
    puller: Arc<Puller>,
    trimmer: Arc<Mutex<Trimmer>>,
    shared: Option<Shared>,
}

impl ImageStore {
    /// Creates the directory if need be and clears away half-done work, except partial downloads.
    pub fn open(dir: &Path, options: Options) -> Result<Self, Error> {
        let cache = Cache::open(dir)?;
        let trimmer = Arc::new(Mutex::new(Trimmer::new(cache.clone())));
        Ok(Self { puller: Arc::new(Puller::new(cache.clone(), options)), trimmer, cache, shared: None })
    }

    /// The same store, as a cache of the imported images in `depot`, which alone then knows their names.
    pub fn sharing(&self, depot: Option<Depot>) -> Self {
        Self { shared: depot.map(Shared), ..self.clone() }
    }

    /// Copies the images whose only copy is here to `depot`, with their names, and says how many.
    pub async fn publish_imported(&self, depot: Depot) -> Result<usize, Error> {
        Shared(depot).publish_imported(&self.cache).await
    }

    /// Finds the image here by its digest or an imported tag, or else pulls it from its registry.
    ///
    /// Callers that ask for the same reference share one pull, which goes on if they are dropped.
    pub async fn pull(
        &self,
        reference: &str,
        progress: impl Fn(Progress) + Send + Sync,
    ) -> Result<Arc<Image>, Error> {
        let mut reference: Reference = reference.parse()?;
        let found = match (&self.shared, reference.digest) {
            (Some(shared), None) => {
                reference.digest = shared.resolve(tag_key(&reference)).await?;
                reference.digest.map_or(Ok(None), |digest| self.cache.find_digest(digest))?
            }
            _ => self.cache.find(&reference)?,
        };
        let record = match found {
            Some(record) => record,
            None => self.puller.pull(&reference, self.shared.as_ref(), progress).await?,
        };
        Ok(self.cache.image(reference.name(), record))
    }

    /// Loads the images in a tar stream (plain, gzip or zstd) of an OCI layout or from `docker save`.
    /// `name` replaces the names in the archive. Blocks until the images are on disk.
    pub fn import(&self, archive: impl Read, name: Option<&str>) -> Result<Vec<Arc<Image>>, Error> {
        import::import(&self.cache, self.shared.as_ref(), archive, name)
    }

    /// Removes pulled images, least recently used first, until they take at most `budget_bytes`. Blocks.
    ///
    /// It spares the digests in `in_use`, whatever was asked for in the last ten minutes, and what a pull
    /// or an import is building on. Imported images and their layers are neither counted nor removed,
    /// unless they are shared.
    pub fn trim(&self, budget_bytes: u64, in_use: &[String]) -> Result<(), Error> {
        let digests = in_use.iter().filter_map(|reference| reference.parse::<Reference>().ok()?.digest);
        self.trimmer.lock().trim(budget_bytes, &digests.collect())
    }
}
