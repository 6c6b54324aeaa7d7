//! The files that the guest's kernel knows, by the numbers that it knows them by.
//!
//! A node is a name in a parent and not an inode of the host's, so the table holds on another host, over
//! files that were unpacked anew. Descriptors are opened when they are needed. Only an open file that has
//! lost its name depends on one.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;

use rustix::fs::{self, FileType, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::wire::Attributes;

pub const ROOT: u64 = 1;
const DEEPEST: usize = 2048;
/// Descriptors that files must leave, for listing directories and for the node's orders.
const SPARE_DESCRIPTORS: i32 = 16;
pub const SET_ID: u32 = 0o6000;

/// A parent, and an entry in it.
pub type Name = (u64, Vec<u8>);

#[derive(Default, Serialize, Deserialize)]
pub struct Node {
    /// Several only by links that the guest made while it knew the node. An overlay parts an image's
    /// links at the first write, so those are nodes of their own.
    names: Vec<Name>,
    lookups: u64,
    pub opens: u64,
    /// Since it was last closed by all.
    pub is_written: bool,
    pub is_volatile: bool,
    /// As last seen. Its inode number never changes.
    pub attributes: Attributes,
    /// Its size and time of modification when it was last opened.
    pub version: (u64, (i64, u32)),
    /// Then, too.
    pub was_unsettled: bool,
    /// On this host.
    #[serde(skip)]
    identity: Option<(u64, u64)>,
    #[serde(skip)]
    pub file: Option<Rc<File>>,
}

impl Node {
    /// Whether it can change only as the guest's kernel sees it change. Any of a file's links may be
    /// forgotten, and come back as another node.
    pub fn is_settled(&self) -> bool {
        let Attributes { links, mode, .. } = self.attributes;
        let is_plain = links <= 1 && mode & SET_ID == 0;
        !self.is_volatile && (is_plain || self.attributes.kind() != FileType::RegularFile)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Nodes {
    pub all: BTreeMap<u64, Node>,
    last: u64,
    /// Changes with the host's inode numbers, so that no new node takes the number of an old one.
    salt: u64,
    #[serde(skip)]
    named: HashMap<Name, u64>,
    #[serde(skip)]
    root: PathBuf,
}

impl Nodes {
    pub fn new(root: PathBuf) -> Self {
        let top = Node { attributes: Attributes { ino: ROOT, ..Default::default() }, ..Default::default() };
        Self { all: [(ROOT, top)].into(), last: ROOT, salt: 0, named: HashMap::new(), root }
    }

    pub fn replace_with(&mut self, saved: Self) {
        let names = saved.all.iter().flat_map(|(id, node)| node.names.iter().map(|name| (name.clone(), *id)));
        let (named, root) = (names.collect(), std::mem::take(&mut self.root));
        *self = Self { named, root, salt: saved.salt + 1, ..saved };
    }

    pub fn get(&mut self, id: u64) -> Result<&mut Node> {
        self.all.get_mut(&id).ok_or(Errno::STALE)
    }

    pub fn path(&self, id: u64) -> Result<PathBuf> {
        if id == ROOT {
            return Ok(self.root.clone());
        }
        // The guest may have forgotten the directory of one link.
        let names = &self.all.get(&id).ok_or(Errno::STALE)?.names;
        names.iter().find_map(|name| self.path_of(name).ok()).ok_or(Errno::NOENT)
    }

    pub fn path_of(&self, name: &Name) -> Result<PathBuf> {
        let mut names = vec![name];
        while let Some((parent, _)) = names.last().filter(|name| name.0 != ROOT) {
            let above = self.all.get(parent).and_then(|node| node.names.first());
            names.push(above.filter(|_| names.len() < DEEPEST).ok_or(Errno::NOENT)?);
        }
        let mut path = self.root.clone();
        path.extend(names.iter().rev().map(|name| OsStr::from_bytes(&name.1)));
        Ok(path)
    }

    /// The number that the guest is shown for what the host knows as `identity`.
    pub fn ino(&self, name: &Name, identity: (u64, u64)) -> u64 {
        if let Some(node) = self.named.get(name).and_then(|id| self.all.get(id)) {
            return node.attributes.ino;
        }
        let mut hasher = DefaultHasher::new();
        (self.salt, identity).hash(&mut hasher);
        hasher.finish() >> 1
    }

    /// Counts one more reference of the guest's.
    pub fn look_up(&mut self, name: Name, is_volatile: bool) -> Result<u64> {
        let stat = fs::lstat(self.path_of(&name)?)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        let is_replaced = |node: &Node| {
            let is_another = node.identity.is_some_and(|known| known != identity(&stat));
            node.attributes.kind() != kind || (is_volatile && is_another && kind != FileType::Directory)
        };
        if self.named.get(&name).and_then(|id| self.all.get(id)).is_some_and(is_replaced) {
            self.unname(&name);
        }
        let ino = self.ino(&name, identity(&stat));
        let id = self.named.get(&name).copied().unwrap_or_else(|| {
            self.last += 1;
            self.all.insert(self.last, Node { is_volatile, ..Default::default() });
            self.name(self.last, name);
            self.last
        });
        let node = self.get(id)?;
        node.lookups += 1;
        (node.attributes, node.identity) = (Attributes::of(&stat, ino), Some(identity(&stat)));
        Ok(id)
    }

    pub fn forget(&mut self, id: u64, lookups: u64) {
        let Some(node) = self.all.get_mut(&id).filter(|_| id != ROOT) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            node.names.iter().for_each(|name| _ = self.named.remove(name));
            self.all.remove(&id);
        }
    }

    pub fn name(&mut self, id: u64, name: Name) {
        self.unname(&name);
        if let Some(node) = self.all.get_mut(&id) {
            node.names.push(name.clone());
            self.named.insert(name, id);
        }
    }

    pub fn unname(&mut self, name: &Name) -> Option<u64> {
        let id = self.named.remove(name)?;
        self.all.get_mut(&id)?.names.retain(|it| it != name);
        Some(id)
    }

    /// Before a name is removed, so that those who have the file open keep it.
    pub fn hold(&mut self, name: &Name) -> Result<()> {
        let open = self.named.get(name).copied().filter(|id| self.all.get(id).is_some_and(|it| it.opens > 0));
        match open.map(|id| self.file(id, false)) {
            Some(Err(Errno::NFILE)) => Err(Errno::NFILE),
            _ => Ok(()),
        }
    }

    pub fn refresh(&mut self, id: u64) -> Result<&mut Node> {
        let path = self.path(id);
        let node = self.get(id)?;
        let stat = match (&node.file, path) {
            (Some(file), _) => Some(fs::fstat(file)?),
            (None, Ok(path)) => Some(fs::lstat(path)?),
            (None, Err(_)) => None,
        };
        let gone = Attributes { links: 0, ..node.attributes };
        node.attributes = stat.map_or(gone, |stat| Attributes::of(&stat, gone.ino));
        Ok(node)
    }

    /// Only a regular file is ever opened: a FIFO would block, and a link may lead to another share.
    pub fn file(&mut self, id: u64, to_write: bool) -> Result<Rc<File>> {
        let node = self.get(id)?;
        if let Some(file) = node.file.as_ref().filter(|_| node.is_written || !to_write) {
            return Ok(file.clone());
        }
        let is_written = to_write || node.is_written;
        let access = if is_written { OFlags::RDWR } else { OFlags::RDONLY };
        let file = fs::open(self.path(id)?, access | OFlags::NOFOLLOW | OFlags::NONBLOCK, Mode::empty())?;
        // The lowest free number is always given, so this fails only near the limit.
        rustix::io::fcntl_dupfd_cloexec(&file, file.as_raw_fd() + SPARE_DESCRIPTORS).or(Err(Errno::NFILE))?;
        let stat = fs::fstat(&file)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Err(Errno::INVAL);
        }
        let (file, node) = (Rc::new(File::from(file)), self.get(id)?);
        if node.opens > 0 {
            (node.file, node.is_written, node.identity) =
                (Some(file.clone()), is_written, Some(identity(&stat)));
        }
        Ok(file)
    }

    pub fn release(&mut self, id: u64) -> Result<()> {
        let node = self.get(id)?;
        node.opens = node.opens.saturating_sub(1);
        if node.opens == 0 {
            (node.file, node.is_written) = (None, false);
        }
        Ok(())
    }
}

fn identity(stat: &Stat) -> (u64, u64) {
    (stat.st_dev, stat.st_ino)
}
