//! The copies of objects that count: in storage, or in an outbox until they get there. No cache is asked.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use hibernal_api::node::{SnapshotRef, Verdicts};
use hibernal_storage::Storage;

use crate::manifest::{PackRef, SUFFIX};
use crate::vault::{OUTBOX, local_name};
use crate::{Error, Manifest, blocking};

pub struct Originals {
    outbox: PathBuf,
    pub(crate) storage: Storage,
}

impl Originals {
    /// `dir` is a data directory, or a backup.
    pub fn new(dir: &Path) -> Self {
        Self { outbox: dir.join(OUTBOX), storage: Storage::default() }
    }

    /// Opens the snapshot's manifests, and reads those of its packs that are `wanted`. It fails only if it
    /// cannot tell, as when storage is out of reach.
    pub async fn check(&self, snapshot: &SnapshotRef, wanted: &[String]) -> Result<Verdicts, Error> {
        let mut verdicts = Verdicts::new();
        let mut judge = |uri: String, outcome: Result<(), &Error>| {
            verdicts.insert(uri, outcome.err().map(Error::to_string).unwrap_or_default())
        };
        let (mut packs, mut next) = (Vec::new(), Some((snapshot.clone(), None)));
        while let Some((snapshot, as_base)) = next.take() {
            let manifest = unless_in_doubt(self.manifest(&snapshot).await)?;
            judge(format!("{}{SUFFIX}", snapshot.uri), manifest.as_ref().map(drop));
            let Ok(manifest) = manifest else { break };
            packs.extend(manifest.needed_packs(as_base.as_ref()).cloned());
            next = manifest.provenance.base.filter(|_| as_base.is_none()).map(|it| (it.snapshot(), Some(it)));
        }
        for pack in packs.into_iter().filter(|pack| wanted.contains(&pack.uri)) {
            judge(pack.uri.clone(), unless_in_doubt(self.pack(pack).await)?.as_ref().map(drop));
        }
        Ok(verdicts)
    }

    /// Puts a synced copy of the object in the outbox of `other`.
    pub async fn copy_to(&self, other: &Self, uri: &str) -> Result<u64, Error> {
        let (object, outbox, name) = (self.read(uri).await?, other.outbox.clone(), local_name(uri));
        blocking(move || {
            fs::create_dir_all(&outbox)?;
            let mut file = File::create(outbox.join(name))?;
            file.write_all(&object)?;
            Ok(file.sync_all().map(|()| object.len() as u64)?)
        })
        .await
    }

    pub(crate) async fn manifest(&self, snapshot: &SnapshotRef) -> Result<Manifest, Error> {
        let uri = format!("{}{SUFFIX}", snapshot.uri);
        Manifest::unseal(self.read(&uri).await?, &snapshot.key, &uri)
    }

    pub(crate) async fn pack(&self, pack: PackRef) -> Result<Vec<u8>, Error> {
        let object = self.read(&pack.uri).await?;
        blocking(move || pack.check(&object).map(|()| object)).await
    }

    /// The outbox first: an object leaves it only once it is in storage.
    async fn read(&self, uri: &str) -> Result<Vec<u8>, Error> {
        let unsent = self.outbox.join(local_name(uri));
        match blocking(move || Ok(fs::read(unsent)?)).await {
            Err(Error::Io(error)) if error.kind() == ErrorKind::NotFound => self.storage.get(uri).await,
            read => read,
        }
    }
}

fn unless_in_doubt<T>(outcome: Result<T, Error>) -> Result<Result<T, Error>, Error> {
    match outcome {
        Err(error @ Error::Unreachable { .. }) => Err(error),
        known => Ok(known),
    }
}
