//! Copying a stopped server's snapshots to other URIs, which leaves the originals as they are.
//!
//! Packs are copied byte for byte. A manifest names them by URI, so it is written anew, and under a new
//! key: sealing other bytes under the old one would repeat a nonce.

use std::collections::HashSet;
use std::path::Path;

use hibernal_api::node::{Secret, SnapshotRef};
use hibernal_storage::if_present;
use parking_lot::Mutex;

use crate::manifest::{PackRef, SUFFIX};
use crate::{Error, Manifest, Originals};

pub struct Transplant<'a> {
    originals: Originals,
    moved: &'a (dyn Fn(&str) -> String + Sync),
    salt: Secret,
    begun: Mutex<HashSet<String>>,
}

impl<'a> Transplant<'a> {
    /// `moved` gives the new URI of a snapshot or an object, which must be the old URI of none.
    pub fn new(data_dir: &Path, moved: &'a (dyn Fn(&str) -> String + Sync)) -> Self {
        Self { originals: Originals::new(data_dir), moved, salt: Secret::random(), begun: Mutex::default() }
    }

    /// The key of a snapshot's copy.
    pub fn new_key(&self, old: &Secret) -> Secret {
        Secret(blake3::keyed_hash(&old.0, &self.salt.0).into())
    }

    /// Copies all that the snapshot needs, and reads each copy back. What it shares with another is copied
    /// by the call that comes to it first, so none is whole until every call has succeeded.
    /// Returns the original manifest.
    pub async fn copy(&self, snapshot: &SnapshotRef) -> Result<Manifest, Error> {
        let manifest = self.copy_manifest(snapshot).await?;
        let mut packs: Vec<_> = manifest.used_packs().cloned().collect();
        if let Some(base) = &manifest.provenance.base {
            let golden = self.copy_manifest(&base.snapshot()).await?;
            packs.extend(golden.needed_packs(Some(base)).cloned());
        }
        for pack in packs {
            self.copy_pack(pack).await?;
        }
        Ok(manifest)
    }

    /// Returns the original.
    async fn copy_manifest(&self, snapshot: &SnapshotRef) -> Result<Manifest, Error> {
        let uri = format!("{}{SUFFIX}", snapshot.uri);
        let original = self.originals.manifest(snapshot).await?;
        if self.begun.lock().insert(uri.clone()) {
            let copy = self.rewrite(original.clone()).seal(&self.new_key(&snapshot.key));
            self.write(&(self.moved)(&uri), copy).await?;
        }
        Ok(original)
    }

    fn rewrite(&self, mut manifest: Manifest) -> Manifest {
        let mut uris: Vec<_> = manifest.packs.iter_mut().map(|pack| &mut pack.uri).collect();
        if let Some(base) = &mut manifest.provenance.base {
            base.key = self.new_key(&base.snapshot().key).0.into();
            uris.extend(base.objects.iter_mut().chain([&mut base.uri]));
        }
        uris.into_iter().filter(|uri| !uri.is_empty()).for_each(|uri| *uri = (self.moved)(uri));
        manifest
    }

    async fn copy_pack(&self, pack: PackRef) -> Result<(), Error> {
        if !self.begun.lock().insert(pack.uri.clone()) {
            return Ok(());
        }
        let new_uri = (self.moved)(&pack.uri);
        if if_present(self.originals.storage.get(&new_uri).await)?
            .is_some_and(|earlier| pack.check(&earlier).is_ok())
        {
            return Ok(());
        }
        self.write(&new_uri, self.originals.pack(pack).await?).await
    }

    async fn write(&self, uri: &str, object: Vec<u8>) -> Result<(), Error> {
        let written = blake3::hash(&object);
        self.originals.storage.put(uri, object).await?;
        if blake3::hash(&self.originals.storage.get(uri).await?) != written {
            return Err(Error::Damaged { uri: uri.into(), how: "it does not read back as it was written" });
        }
        Ok(())
    }
}
