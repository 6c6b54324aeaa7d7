//! Writing a snapshot. The caller removes the directory of one that is not finished.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::manifest::{self, Object};
use crate::{Error, MEMORY, Manifest, Provenance, at, checksum, tree, tree_object};

pub struct Writer {
    dir: PathBuf,
    /// How many directories above `dir` gained an entry.
    new_levels: usize,
    manifest: Manifest,
}

impl Writer {
    pub fn create(dir: &Path, provenance: Provenance) -> Result<Self, Error> {
        let new_levels = dir.ancestors().take_while(|dir| !dir.exists()).count();
        // Memory holds the workload's secrets.
        DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(at(dir))?;
        Ok(Self { dir: dir.to_owned(), new_levels, manifest: Manifest { provenance, ..Manifest::default() } })
    }

    /// Where the runtime should write its image of memory, if the snapshot is to have one.
    pub fn memory_dir(&self) -> PathBuf {
        self.dir.join(MEMORY)
    }

    /// Nothing may change the tree meanwhile.
    pub fn add_tree(&mut self, name: &str, root: BorrowedFd<'_>) -> Result<(), Error> {
        let path = self.dir.join(tree_object(name));
        let pack = || {
            let mut archive = BufWriter::with_capacity(1 << 18, File::create_new(&path)?);
            let summary = tree::pack(root, &mut archive)?;
            archive.flush().map(|()| summary)
        };
        self.manifest.trees.insert(name.to_owned(), pack().map_err(at(&path))?);
        Ok(())
    }

    /// Reads every object back for its checksum, and syncs it all.
    pub(crate) fn finish(mut self) -> Result<(PathBuf, Manifest), Error> {
        let mut objects: Vec<String> = self.manifest.trees.keys().map(|name| tree_object(name)).collect();
        let memory = self.memory_dir();
        if memory.exists() {
            for entry in fs::read_dir(&memory).map_err(at(&memory))? {
                objects.push(format!("{MEMORY}/{}", entry.map_err(at(&memory))?.file_name().display()));
            }
            sync(&memory)?;
        }
        for name in objects {
            let path = self.dir.join(&name);
            self.manifest.objects.insert(name, seal_object(&path).map_err(at(&path))?);
        }
        let path = self.dir.join(manifest::FILE);
        fs::write(&path, self.manifest.seal()).map_err(at(&path))?;
        path.ancestors().take(self.new_levels + 2).try_for_each(sync)?;
        Ok((self.dir, self.manifest))
    }
}

fn seal_object(path: &Path) -> io::Result<Object> {
    let file = File::open(path)?;
    // One waits for the disk and the other for the CPU.
    let (blake3, synced) = std::thread::scope(|scope| {
        let synced = scope.spawn(|| file.sync_all());
        (checksum(&file), synced.join())
    });
    synced.map_err(|_| io::Error::other("syncing panicked"))??;
    Ok(Object { size: file.metadata()?.len(), blake3: blake3? })
}

fn sync(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|file| file.sync_all()).map_err(at(path))
}
