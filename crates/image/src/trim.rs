//! Keeps pulled images within a budget, by marking what the remaining images need and sweeping the rest.
//!
//! The final choice and the removal happen under the cache's `claims` lock. Finding an image stamps it as
//! used under that lock, and a pull or import claims each item under it before relying on the item.
//! Shelves are swept last first, so a kill leaves only unneeded items, which the next trim removes.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime},
};

use tempfile::TempDir;

use crate::{
    cache::{Cache, ImageRecord, Item, Shelf, read_record},
    digest::Digest,
    error::{Blame, Result},
    manifest::{self, Document},
};

/// Whoever has just asked for an image has this long to name it in a template.
const GRACE: Duration = Duration::from_secs(10 * 60);

pub struct Trimmer {
    cache: Cache,
    /// Items never change, and a layer is slow to measure.
    sizes: HashMap<Item, u64>,
}

struct Stored {
    record: ImageRecord,
    last_used: SystemTime,
    parts: HashSet<Item>,
}

impl Trimmer {
    pub fn new(cache: Cache) -> Self {
        Self { cache, sizes: HashMap::new() }
    }

    pub fn trim(&mut self, budget_bytes: u64, in_use: &HashSet<Digest>) -> Result<()> {
        // This first look does the measuring, so that the lock is held only briefly.
        if self.unneeded(budget_bytes, in_use)?.is_empty() {
            return Ok(());
        }
        let cache = self.cache.clone();
        let bin = TempDir::new_in(cache.tmp()).on_disk("write in", &cache.tmp())?;
        let claims = cache.claims.lock();
        let mut doomed = self.unneeded(budget_bytes, in_use)?;
        doomed.retain(|item| claims.values().all(|claimed| !claimed.contains(item)));
        for shelf in Shelf::ALL.into_iter().rev() {
            for (index, item) in doomed.iter().enumerate().filter(|(_, item)| item.0 == shelf) {
                let path = shelf.item(&cache.root, item.1);
                fs::rename(&path, bin.path().join(index.to_string())).on_disk("remove", &path)?;
                self.sizes.remove(item);
            }
            cache.sync(shelf)?;
        }
        drop(claims);
        bin.close().on_disk("clean up", &cache.tmp())
    }

    /// What no image needs, once enough pulled ones are let go.
    fn unneeded(&mut self, budget_bytes: u64, in_use: &HashSet<Digest>) -> Result<Vec<Item>> {
        let (mut pulled, imported): (Vec<_>, Vec<_>) =
            self.images()?.into_iter().partition(|image| image.record.pulled);
        let permanent: HashSet<Item> = imported.into_iter().flat_map(|image| image.parts).collect();
        let mut users: HashMap<Item, usize> = HashMap::new();
        for part in pulled.iter().flat_map(|image| image.parts.difference(&permanent)) {
            *users.entry(*part).or_default() += 1;
        }
        let mut total = users.keys().map(|&item| self.size(item)).sum::<Result<u64>>()?;

        pulled.retain(|image| {
            !in_use.contains(&image.record.digest) && image.last_used.elapsed().is_ok_and(|age| age > GRACE)
        });
        pulled.sort_by_key(|image| image.last_used);
        for image in pulled {
            if total <= budget_bytes {
                break;
            }
            for &part in image.parts.difference(&permanent) {
                if *users.entry(part).and_modify(|count| *count -= 1).or_default() == 0 {
                    users.remove(&part);
                    total -= self.size(part)?;
                }
            }
        }

        let mut items = Vec::new();
        for shelf in Shelf::ALL.into_iter().filter(|shelf| *shelf != Shelf::Tags) {
            items.extend(self.cache.keys(shelf)?.into_iter().map(|key| (shelf, key)));
        }
        items.retain(|item| !permanent.contains(item) && !users.contains_key(item));
        Ok(items)
    }

    fn images(&self) -> Result<Vec<Stored>> {
        let mut images = Vec::new();
        for digest in self.cache.keys(Shelf::Images)? {
            let path = Shelf::Images.item(&self.cache.root, digest);
            let Some(record) = read_record(&path)? else { continue };
            let last_used = fs::metadata(&path).and_then(|file| file.modified()).on_disk("read", &path)?;
            images.push(Stored { parts: self.parts(&record)?, record, last_used });
        }
        Ok(images)
    }

    /// An index's parts include the image that it leads to on this machine.
    fn parts(&self, record: &ImageRecord) -> Result<HashSet<Item>> {
        let root = &self.cache.root;
        let mut parts: HashSet<Item> = record.layers.iter().map(|&key| (Shelf::Layers, key)).collect();
        let mut digest = record.digest;
        let manifest = loop {
            parts.extend([(Shelf::Images, digest), (Shelf::Blobs, digest)]);
            let path = Shelf::Blobs.item(root, digest);
            let document = fs::read(&path).on_disk("read", &path)?;
            digest.verify(Digest::of(&document), path.display())?;
            match Document::parse(&document)? {
                Document::Index(entries) => digest = manifest::choose(&entries)?.digest,
                Document::Manifest(manifest) => break manifest,
            }
        };
        parts.insert((Shelf::Blobs, manifest.config.digest));
        for blob in manifest.layers.iter().map(|layer| layer.digest) {
            parts.extend([(Shelf::Blobs, blob), (Shelf::DiffIds, blob)]);
            parts.extend(read_record(&Shelf::DiffIds.item(root, blob))?.map(|key| (Shelf::Layers, key)));
        }
        Ok(parts)
    }

    fn size(&mut self, item: Item) -> Result<u64> {
        if let Some(&size) = self.sizes.get(&item) {
            return Ok(size);
        }
        let path = item.0.item(&self.cache.root, item.1);
        let size = if path.exists() { disk_usage(&path).on_disk("measure", &path)? } else { 0 };
        self.sizes.insert(item, size);
        Ok(size)
    }
}

fn disk_usage(root: &Path) -> io::Result<u64> {
    let (mut pending, mut seen, mut bytes) = (vec![root.to_owned()], HashSet::new(), 0);
    while let Some(path) = pending.pop() {
        let metadata = match fs::symlink_metadata(&path) {
            // A layer may hold a path that is too long to reach from outside it.
            Err(error) if error.kind() == io::ErrorKind::InvalidFilename => continue,
            other => other?,
        };
        if seen.insert(metadata.ino()) {
            bytes += metadata.blocks() * 512;
        }
        if metadata.is_dir() {
            for entry in fs::read_dir(&path)? {
                pending.push(entry?.path());
            }
        }
    }
    Ok(bytes)
}
