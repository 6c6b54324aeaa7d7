//! Images in a backup: the store's blobs and records, without the layers, which are unpacked anew.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use crate::{
    cache::{Cache, ImageRecord, Shelf, read_record},
    digest::Digest,
    error::{Blame, Result},
    manifest::Config,
    outline::Outline,
    reference::Reference,
    staging::{Source, Staging},
};

pub struct BackedUp {
    pub copied: usize,
    /// References that are in use, and that the store has no image for.
    pub lacking: Vec<String>,
}

/// Blocks. Copies the imported images and those `in_use` out of a store that a server may have open.
/// Nothing is synced.
pub fn back_up(store: &Path, in_use: &BTreeSet<String>, to: &Path) -> Result<BackedUp> {
    let (from, to) = (Cache::at(store), Cache::open(to)?);
    let digest = |reference: &String| reference.parse::<Reference>().ok()?.digest;
    let wanted: Vec<_> = in_use.iter().filter_map(digest).collect();
    // Names first, so that each one's image is there by the time that those are listed.
    copy_tags(&from, &to)?;
    let mut copied = Vec::new();
    for record in records(&from)?.iter().filter(|it| !it.pulled || wanted.contains(&it.digest)) {
        copy_blobs(&from, record.digest, |blob| Shelf::Blobs.item(&to.root, blob))?;
        copy(Shelf::Images, record.digest, &from, &to)?;
        copied.push(record.digest);
    }
    let lacking = in_use.iter().filter(|it| !digest(it).is_some_and(|it| copied.contains(&it)));
    Ok(BackedUp { copied: copied.len(), lacking: lacking.cloned().collect() })
}

/// Blocks. Fills a store that no server has open.
pub fn restore(backup: &Path, store: &Path) -> Result<usize> {
    let (from, to) = (Cache::at(backup), Cache::open(store)?);
    let records = records(&from)?;
    for record in &records {
        let staging = Staging::new(&to, if record.pulled { Source::Elsewhere } else { Source::Archive })?;
        let Outline { documents, manifest } =
            copy_blobs(&from, record.digest, |blob| staging.staged(Shelf::Blobs, blob))?;
        let config = Config::parse(&staging.read_document(manifest.config.digest)?, &manifest)?;
        staging.add_image(&documents, &manifest, config)?;
        staging.commit()?;
    }
    copy_tags(&from, &to).map(|()| records.len())
}

fn records(cache: &Cache) -> Result<Vec<ImageRecord>> {
    let read = |digest| read_record(&Shelf::Images.item(&cache.root, digest)).transpose();
    cache.keys(Shelf::Images)?.into_iter().filter_map(read).collect()
}

fn copy_tags(from: &Cache, to: &Cache) -> Result<()> {
    from.keys(Shelf::Tags)?.into_iter().try_for_each(|key| copy(Shelf::Tags, key, from, to))
}

fn copy(shelf: Shelf, key: Digest, from: &Cache, to: &Cache) -> Result<()> {
    let path = shelf.item(&from.root, key);
    fs::copy(&path, shelf.item(&to.root, key)).map(drop).on_disk("copy", &path)
}

/// Each copy is read back.
fn copy_blobs(from: &Cache, image: Digest, place: impl Fn(Digest) -> PathBuf) -> Result<Outline> {
    let locate = |blob| Shelf::Blobs.item(&from.root, blob);
    let outline = Outline::read(image, locate)?;
    for blob in outline.blobs() {
        let (original, copy) = (locate(blob), place(blob));
        if !copy.exists() {
            fs::copy(&original, &copy).on_disk("copy", &original)?;
            blob.verify(Digest::of_file(&copy).on_disk("read", &copy)?, original.display())?;
        }
    }
    Ok(outline)
}
