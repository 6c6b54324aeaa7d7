//! Whether an image could still be had, and whole.

use crate::{
    ImageStore,
    cache::{Cache, ImageRecord, Shelf, read_record},
    digest::Digest,
    error::{Blame, Error, Result},
    outline::Outline,
    reference::Reference,
};

impl ImageStore {
    /// Reads every blob of an image that is kept here or in a cluster's storage. For any other it asks the
    /// registry for the manifest. The files of unpacked layers have no checksums, and are not read.
    pub async fn check(&self, reference: &str) -> Result<()> {
        let reference: Reference = reference.parse()?;
        match (&self.shared, reference.digest) {
            (Some(shared), Some(digest)) if shared.has(digest).await? => return shared.check(digest).await,
            (None, Some(digest)) => {
                let cache = self.cache.clone();
                let checked = tokio::task::spawn_blocking(move || cache.check(digest)).await;
                if checked.on_disk("check", &self.cache.root)?? {
                    return Ok(());
                }
            }
            _ => {}
        }
        let found = self.puller.top_in_registry(&reference).await;
        found.map(drop).map_err(|error| error.during("it is not stored, and its registry does not give it"))
    }
}

impl Cache {
    /// Blocks. `false` if it has no such image.
    fn check(&self, image: Digest) -> Result<bool> {
        let record: Option<ImageRecord> = read_record(&Shelf::Images.item(&self.root, image))?;
        let Some(record) = record else { return Ok(false) };
        if let Some(layer) = self.lost_layer(&record) {
            let lost = Error::NotFound(format!("{} is missing; import the image again", layer.display()));
            return if record.pulled { Ok(false) } else { Err(lost) };
        }
        let locate = |blob| Shelf::Blobs.item(&self.root, blob);
        for blob in Outline::read(image, locate)?.blobs() {
            let path = locate(blob);
            blob.verify(Digest::of_file(&path).on_disk("read", &path)?, path.display())?;
        }
        Ok(true)
    }
}
