//! What a snapshot's trees do not hold and the guest's memory counts on: the table of nodes, files that are
//! open but deleted, and sockets.
//!
//! The saved file is some JSON, and then each deleted file from the start of a page.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, BufWriter, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use hibernal_vm::sparse;
use rustix::fs::{self, CWD, FileType, Gid, MemfdFlags, Timespec, Timestamps, Uid};
use serde::Deserialize;

use super::Files;
use super::entries::{Listing, give};
use super::nodes::{Nodes, ROOT};

const PAGE_BYTES: u64 = 4096;
/// Beyond the size of the disk, for deleted files that came from an image or an external volume.
const MOST_FROM_ELSEWHERE: u64 = 64 << 20;

impl Files {
    pub fn save(&mut self, to: &File) -> Result<()> {
        let is_deleted = |id: &u64| self.nodes.all[id].file.is_some() && self.nodes.path(*id).is_err();
        let deleted = Vec::from_iter(self.nodes.all.keys().copied().filter(is_deleted));
        deleted.iter().try_for_each(|id| self.nodes.refresh(*id).map(drop))?;
        // One file can be deleted under many names, and each is a copy on the host's disk.
        let bytes: u64 = deleted.iter().map(|id| self.nodes.all[id].attributes.blocks * 512).sum();
        let disk = fs::statvfs(self.disk()?)?;
        ensure!(
            bytes <= disk.f_blocks * disk.f_frsize + MOST_FROM_ELSEWHERE,
            "its open, deleted files hold {} MiB, which is more than its disk; close them",
            bytes >> 20
        );
        // As a stream, since the guest decides how large the tables are.
        let mut writer = BufWriter::new(to);
        serde_json::to_writer(&mut writer, &(&self.nodes, &self.listings, &deleted))?;
        let mut end = writer.stream_position()?;
        for id in deleted {
            let (at, size) = (end.next_multiple_of(PAGE_BYTES), self.nodes.get(id)?.attributes.size);
            end = at.saturating_add(size);
            to.set_len(end).context("an open, deleted file is too large to save")?;
            sparse::copy(&*self.nodes.file(id, false)?, 0..size, to, at)?;
        }
        Ok(())
    }

    pub fn load(&mut self, from: &File) -> Result<()> {
        let mut reader = BufReader::new(from);
        let (nodes, listings, deleted): (Nodes, BTreeMap<u64, Listing>, Vec<u64>) =
            Deserialize::deserialize(&mut serde_json::Deserializer::from_reader(&mut reader))?;
        let (mut end, disk) = (reader.stream_position()?, self.disk()?);
        self.nodes.replace_with(nodes);
        self.listings = listings;
        for id in deleted {
            let node = self.nodes.get(id)?;
            let (at, it) = (end.next_multiple_of(PAGE_BYTES), node.attributes);
            end = at + it.size;
            let file = nameless_copy(from, at..end, &disk).context("remaking an open, deleted file")?;
            fs::fchown(&file, Some(Uid::from_raw_unchecked(it.uid)), Some(Gid::from_raw_unchecked(it.gid)))?;
            fs::fchmod(&file, it.mode.into())?;
            let [last_access, last_modification, _] =
                it.times.map(|(tv_sec, nanos)| Timespec { tv_sec, tv_nsec: nanos.into() });
            fs::futimens(&file, &Timestamps { last_access, last_modification })?;
            node.file = Some(Rc::new(file));
        }
        for (id, node) in self.nodes.all.iter().filter(|(_, node)| node.attributes.kind() == FileType::Socket)
        {
            let it = node.attributes;
            // On an external volume it is still there.
            if let Ok(path) = self.nodes.path(*id)
                && fs::mknodat(CWD, &path, FileType::Socket, it.mode.into(), 0).is_ok()
            {
                give(&path, it.mode, it.uid, Some(it.gid))?;
            }
        }
        Ok(())
    }

    /// A directory on the sandbox's disk.
    fn disk(&self) -> Result<PathBuf> {
        Ok(self.nodes.path(ROOT)?.join(hibernal_vm::root_share(0)))
    }
}

/// On the disk, so that it counts as it did. One that came from elsewhere may not fit, and is kept in memory.
fn nameless_copy(from: &File, range: Range<u64>, disk: &Path) -> Result<File> {
    let fill = |file: File| {
        file.set_len(range.end - range.start)?;
        sparse::copy(from, range.clone(), &file, 0).map(|()| file)
    };
    let path = disk.join(".hibernal-deleted");
    let made = File::options().read(true).write(true).create_new(true).open(&path);
    let on_disk = made.and_then(|file| fill(fs::unlink(&path).map(|()| file)?));
    Ok(on_disk.or_else(|_| fill(fs::memfd_create("deleted", MemfdFlags::CLOEXEC)?.into()))?)
}
