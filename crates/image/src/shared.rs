//! Imported images in a cluster's depot, where every node finds them.
//!
//! ```text
//! images/blobs/DIGEST   a bundle of one file: a manifest, a configuration or a layer, as it came
//! images/names/HASH     a note: the digest that an imported name and tag stand for
//! ```
//!
//! What refers to a blob is stored after it, so an image whose own digest is there is whole.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

use futures::{StreamExt, TryStreamExt, stream};
use hibernal_storage::{Bundle, Depot};

use crate::{
    cache::{Cache, ImageRecord, Shelf, read_record},
    digest::{Digest, Hasher},
    error::{Blame, Error, Result},
    limits,
    manifest::{self, Document},
    outline::{self, Outline},
    room::Room,
};

const BLOBS_AT_ONCE: usize = 4;

#[derive(Clone)]
pub struct Shared(pub Depot);

impl Shared {
    pub async fn resolve(&self, tag_key: Digest) -> Result<Option<Digest>> {
        let note = self.0.note(&name_of_tag(tag_key)).await?;
        note.map(|digest| String::from_utf8_lossy(&digest).parse()).transpose()
    }

    pub async fn name(&self, tag_key: Digest, image: Digest) -> Result<()> {
        Ok(self.0.put_note(&name_of_tag(tag_key), image.to_string().as_bytes()).await?)
    }

    /// Stores an image whose blobs are where `locate` says, and returns their digests.
    pub async fn publish(&self, image: Digest, locate: impl Fn(Digest) -> PathBuf) -> Result<Vec<Digest>> {
        let Outline { documents, manifest } = Outline::read(image, &locate)?;
        let parts = outline::parts(&manifest);
        let puts: Vec<_> = parts.iter().map(|&blob| self.put(blob, locate(blob))).collect();
        stream::iter(puts).buffer_unordered(BLOBS_AT_ONCE).try_collect::<()>().await?;
        for &document in documents.iter().rev() {
            self.put(document, locate(document)).await?;
        }
        Ok([parts, documents].concat())
    }

    /// Stores every image that was imported into the cache, reads it back, and then stores the names.
    pub async fn publish_imported(&self, cache: &Cache) -> Result<usize> {
        let mut images = 0;
        for digest in cache.keys(Shelf::Images)? {
            let record: Option<ImageRecord> = read_record(&Shelf::Images.item(&cache.root, digest))?;
            if record.is_some_and(|record| !record.pulled) {
                for blob in self.publish(digest, |blob| Shelf::Blobs.item(&cache.root, blob)).await? {
                    self.read_back(blob).await?;
                }
                images += 1;
            }
        }
        for key in cache.keys(Shelf::Tags)? {
            if let Some(image) = read_record(&Shelf::Tags.item(&cache.root, key))? {
                self.name(key, image).await?;
            }
        }
        Ok(images)
    }

    /// Reads all its blobs.
    pub async fn check(&self, mut image: Digest) -> Result<()> {
        let manifest = loop {
            match Document::parse(&self.document(image).await?)? {
                Document::Index(entries) => image = manifest::choose(&entries)?.digest,
                Document::Manifest(manifest) => break manifest,
            }
        };
        for blob in outline::parts(&manifest) {
            self.read_back(blob).await?;
        }
        Ok(())
    }

    async fn read_back(&self, blob: Digest) -> Result<()> {
        copy(&self.existing(blob).await?, blob, io::sink(), &|_| ()).await.map(drop)
    }

    pub async fn has(&self, image: Digest) -> Result<bool> {
        Ok(self.0.has(&name_of_blob(image)).await?)
    }

    pub async fn document(&self, digest: Digest) -> Result<Vec<u8>> {
        let bundle = self.existing(digest).await?;
        if bundle.size() > limits::DOCUMENT_BYTES {
            return Err(Error::Invalid(format!("{digest} is too large to be a manifest")));
        }
        copy(&bundle, digest, Vec::new(), &|_| ()).await
    }

    /// Writes a verified blob to a new file.
    pub async fn blob(&self, digest: Digest, to: &Path, report: &(dyn Fn(u64) + Sync)) -> Result<()> {
        let bundle = self.existing(digest).await?;
        let file = File::create(to).on_disk("create", to)?;
        Room::at(to).ask(bundle.size()).on_disk("write", to)?;
        copy(&bundle, digest, file, report).await.map(drop)
    }

    async fn existing(&self, blob: Digest) -> Result<Bundle> {
        let name = name_of_blob(blob);
        let missing = || hibernal_storage::Error::Missing { uri: self.0.uri(&name) }.into();
        self.0.bundle(&name).await?.ok_or_else(missing)
    }

    async fn put(&self, blob: Digest, file: PathBuf) -> Result<()> {
        Ok(self.0.put_bundle(&name_of_blob(blob), file.parent().unwrap_or(&file), &[blob.hex()]).await?)
    }
}

async fn copy<W: Write + Send + 'static>(
    bundle: &Bundle,
    digest: Digest,
    sink: W,
    report: &(dyn Fn(u64) + Sync),
) -> Result<W> {
    let Hashed(hasher, sink) = bundle.copy(0, Hashed(Hasher::default(), sink), report).await?;
    digest.verify(hasher.digest(), bundle.uri()).map(|()| sink)
}

struct Hashed<W>(Hasher, W);

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.write(bytes).inspect(|&length| self.0.update(&bytes[..length]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

fn name_of_blob(digest: Digest) -> String {
    format!("images/blobs/{}", digest.hex())
}

fn name_of_tag(key: Digest) -> String {
    format!("images/names/{}", key.hex())
}
