//! What a snapshot's trees do not hold and the guest's memory counts on: the table of nodes, files that are
//! open but deleted, and sockets.
//!
//! The saved file is a line of JSON, and then each deleted file from the start of a page.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use hibernal_vm::sparse;
use rustix::fs::{self, CWD, FileType, Gid, MemfdFlags, Uid};

use super::Files;
use super::entries::{Listing, give};
use super::nodes::{Nodes, ROOT};

const PAGE_BYTES: u64 = 4096;

impl Files {
    pub fn save(&mut self, to: &File) -> Result<()> {
        let is_deleted = |id: &u64| self.nodes.all[id].file.is_some() && self.nodes.path(*id).is_err();
        let deleted = Vec::from_iter(self.nodes.all.keys().copied().filter(is_deleted));
        deleted.iter().try_for_each(|id| self.nodes.refresh(*id).map(drop))?;
        let line = serde_json::to_string(&(&self.nodes, &self.listings, &deleted))? + "\n";
        to.write_all_at(line.as_bytes(), 0)?;
        let mut end = line.len() as u64;
        for id in deleted {
            let (at, size) = (end.next_multiple_of(PAGE_BYTES), self.nodes.get(id)?.attributes.size);
            end = at.saturating_add(size);
            to.set_len(end).context("an open, deleted file is too large to save")?;
            sparse::copy(&*self.nodes.file(id, false)?, 0..size, to, at)?;
        }
        Ok(())
    }

    pub fn load(&mut self, from: &File) -> Result<()> {
        let mut line = String::new();
        let mut end = BufReader::new(from).read_line(&mut line)? as u64;
        let (nodes, listings, deleted): (Nodes, BTreeMap<u64, Listing>, Vec<u64>) =
            serde_json::from_str(&line)?;
        self.nodes.replace_with(nodes);
        self.listings = listings;
        for id in deleted {
            let file = nameless_file(&self.nodes.path(ROOT)?).context("remaking an open, deleted file")?;
            let node = self.nodes.get(id)?;
            let (at, it) = (end.next_multiple_of(PAGE_BYTES), node.attributes);
            end = at + it.size;
            file.set_len(it.size)?;
            sparse::copy(from, at..end, &file, 0)?;
            fs::fchown(&file, Some(Uid::from_raw_unchecked(it.uid)), Some(Gid::from_raw_unchecked(it.gid)))?;
            fs::fchmod(&file, it.mode.into())?;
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
}

/// On the sandbox's disk, where the first container's root is, so that it counts as it did.
fn nameless_file(root: &Path) -> Result<File> {
    let path = root.join(hibernal_vm::root_share(0)).join(".hibernal-deleted");
    match File::options().read(true).write(true).create_new(true).open(&path) {
        Ok(file) => Ok(std::fs::remove_file(path).map(|()| file)?),
        Err(_) => Ok(fs::memfd_create("deleted", MemfdFlags::CLOEXEC)?.into()),
    }
}
