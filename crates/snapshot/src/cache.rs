//! A directory of things that can be made again, bounded by dropping the least recently used.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use parking_lot::{Mutex, MutexGuard};

/// A file or directory that is not evicted while this lives.
#[derive(Clone, Debug)]
pub struct Pin(pub(crate) Arc<PathBuf>);

impl Pin {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

struct Item {
    pin: Pin,
    measure: Measure,
    last_use: u64,
}

#[derive(PartialEq, Eq)]
struct Measure {
    bytes: u64,
    /// Changes if anything writes to the item.
    fingerprint: u64,
}

#[derive(Default)]
struct Contents {
    items: HashMap<String, Item>,
    by_use: BTreeMap<u64, String>,
    clock: u64,
    bytes: u64,
}

pub(crate) struct Cache {
    dir: PathBuf,
    scratch: PathBuf,
    budget: u64,
    contents: Mutex<Contents>,
}

impl Cache {
    pub(crate) fn open(dir: PathBuf, scratch: &Path, budget: u64) -> io::Result<Self> {
        let cache = Self { dir, scratch: scratch.to_owned(), budget, contents: Mutex::default() };
        let mut found = Vec::new();
        for entry in fs::read_dir(&cache.dir)? {
            let entry = entry?;
            found.push((entry.metadata()?.ctime(), entry.file_name().to_string_lossy().into_owned()));
        }
        found.sort();
        for (_, name) in found {
            cache.contents.lock().add(&name, cache.dir.join(&name))?;
        }
        cache.trim();
        Ok(cache)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.contents.lock().items.contains_key(name)
    }

    /// An item that has been tampered with is dropped.
    pub(crate) fn get(&self, name: &str) -> Option<Pin> {
        let mut contents = self.contents.lock();
        let item = contents.take(name)?;
        if item.is_intact() {
            return Some(contents.put(name, item.pin, item.measure));
        }
        self.destroy(contents, vec![item]);
        None
    }

    /// Blocks. Moves `staged` in, unless the item is there already: work whose caller gave up ends late,
    /// and must not take a file from under those who have pinned it since.
    pub(crate) fn insert(&self, name: &str, staged: &Path) -> io::Result<Pin> {
        let (mut contents, path) = (self.contents.lock(), self.dir.join(name));
        if let Some(item) = contents.take(name).filter(Item::is_intact) {
            let pin = contents.put(name, item.pin, item.measure);
            drop(contents);
            remove(staged);
            return Ok(pin);
        }
        remove(&path);
        let moved = make_private(&self.dir).and_then(|()| fs::rename(staged, &path));
        let pin = moved.and_then(|()| contents.add(name, path));
        drop(contents);
        self.trim();
        pin
    }

    /// Blocks. With `even_pinned`, users must already have the item open.
    pub(crate) fn remove(&self, name: &str, even_pinned: bool) {
        let mut contents = self.contents.lock();
        if contents.items.get(name).is_some_and(|item| even_pinned || !item.is_pinned()) {
            let item = contents.take(name);
            self.destroy(contents, item.into_iter().collect());
        }
    }

    /// Blocks.
    pub(crate) fn trim(&self) {
        self.shrink_to(self.budget);
    }

    /// Blocks.
    pub(crate) fn shrink_to(&self, bytes: u64) {
        let mut contents = self.contents.lock();
        let mut evicted = Vec::new();
        while contents.bytes > bytes
            && let Some(name) =
                contents.by_use.values().find(|name| !contents.items[*name].is_pinned()).cloned()
        {
            evicted.extend(contents.take(&name));
        }
        self.destroy(contents, evicted);
    }

    /// Frees the names under the lock, and the space, which takes longer, after it.
    fn destroy(&self, mut contents: MutexGuard<'_, Contents>, items: Vec<Item>) {
        let mut trash = Vec::new();
        for item in items {
            contents.clock += 1;
            let shelf = self.dir.file_name().unwrap_or_default().display();
            let aside = self.scratch.join(format!("{shelf}-{}", contents.clock));
            trash.push(
                fs::rename(item.pin.path(), &aside).map_or_else(|_| item.pin.path().to_owned(), |()| aside),
            );
        }
        drop(contents);
        trash.iter().for_each(|path| remove(path));
    }
}

impl Item {
    fn is_pinned(&self) -> bool {
        Arc::strong_count(&self.pin.0) > 1
    }

    fn is_intact(&self) -> bool {
        measure(self.pin.path()).is_ok_and(|now| now == self.measure)
    }
}

impl Contents {
    fn add(&mut self, name: &str, path: PathBuf) -> io::Result<Pin> {
        let measure = measure(&path)?;
        Ok(self.put(name, Pin(Arc::new(path)), measure))
    }

    fn put(&mut self, name: &str, pin: Pin, measure: Measure) -> Pin {
        self.clock += 1;
        self.bytes += measure.bytes;
        self.by_use.insert(self.clock, name.to_owned());
        self.items.insert(name.to_owned(), Item { pin: pin.clone(), measure, last_use: self.clock });
        pin
    }

    fn take(&mut self, name: &str) -> Option<Item> {
        let item = self.items.remove(name)?;
        self.by_use.remove(&item.last_use);
        self.bytes -= item.measure.bytes;
        Some(item)
    }
}

fn measure(path: &Path) -> io::Result<Measure> {
    let mut files = vec![fs::metadata(path)?];
    if files[0].is_dir() {
        for entry in fs::read_dir(path)? {
            files.push(entry?.metadata()?);
        }
    }
    let mut hasher = DefaultHasher::new();
    files.iter().for_each(|file| (file.ino(), file.ctime(), file.ctime_nsec()).hash(&mut hasher));
    Ok(Measure {
        bytes: files.iter().map(|file| file.len().next_multiple_of(4096)).sum(),
        fingerprint: hasher.finish(),
    })
}

pub(crate) fn make_private(dir: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

/// What cannot be removed now goes at the next start.
fn remove(path: &Path) {
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_copy_leaves_a_pinned_item_in_place_and_pinned() {
        let [dir, scratch] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let cache = Cache::open(dir.path().into(), scratch.path(), 0).unwrap();
        let insert = || {
            let staged = scratch.path().join("staged");
            fs::write(&staged, "same").unwrap();
            cache.insert("pack", &staged).unwrap()
        };
        let pin = insert();
        let inode = fs::metadata(pin.path()).unwrap().ino();
        drop(insert());
        cache.trim();
        assert_eq!(fs::metadata(pin.path()).unwrap().ino(), inode);
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
    }
}
