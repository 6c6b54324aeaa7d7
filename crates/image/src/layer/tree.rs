//! Writes one layer's entries as an overlayfs lower directory.
//!
//! Each write names one component under a directory descriptor from [`Stack`], and creates rather than
//! opens, so it cannot pass through a link. Directories get their metadata last: until then nothing
//! inherits a group or an ACL from them.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, BufRead, BufReader},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
    rc::Rc,
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, Stat},
    io::Errno,
};

use super::{
    Guess, Notes, holes,
    stack::{Node, Reached, Stack, hide_whiteouts, make_opaque},
};
use crate::{
    archive::{Entry, Extent, Kind, Metadata, check_length},
    error::malformed,
    limits::Budget,
    stream::{EagerWriter, for_each_chunk},
};

/// This layer's place in the stack.
const OWN: usize = 0;
const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..opq";

pub struct Tree<'a> {
    roots: Vec<PathBuf>,
    stack: Stack,
    knows_below: bool,
    budget: &'a Budget,
    /// Tells the owner and the permissions that a new file gets for free.
    fresh: Stat,
    /// Every directory of this layer, with its metadata once an entry has given it.
    directories: BTreeMap<OsString, Option<Metadata>>,
    guesses: HashMap<PathBuf, Guess>,
    links_below: bool,
    /// For each lower layer that was linked to, the names of its files that have several.
    lower_links: HashMap<usize, HashMap<u64, Vec<PathBuf>>>,
    /// Entries come grouped by directory, so most need no lookup.
    last_parent: Option<(PathBuf, Rc<OwnedFd>)>,
}

/// A name in a directory of this layer.
struct Place<'p> {
    parent: Rc<OwnedFd>,
    name: &'p OsStr,
    path: PathBuf,
}

impl<'a> Tree<'a> {
    pub fn create(root: &Path, below: Option<&[&Path]>, budget: &'a Budget) -> io::Result<Self> {
        fs::mkdir(root, Mode::from_raw_mode(0o777))?;
        let roots: Vec<_> = [root].iter().chain(below.unwrap_or_default()).map(PathBuf::from).collect();
        Ok(Self {
            stack: Stack::open(roots.iter().map(PathBuf::as_path))?,
            roots,
            knows_below: below.is_some(),
            budget,
            fresh: fs::stat(root)?,
            directories: [(OsString::new(), None)].into(),
            guesses: [(PathBuf::new(), Guess::Parent)].into(),
            links_below: false,
            lower_links: HashMap::new(),
            last_parent: None,
        })
    }

    pub fn add(&mut self, entry: &Entry, contents: &mut impl BufRead) -> io::Result<()> {
        let Entry { path, kind, metadata } = entry;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return match kind {
                Kind::Directory => self.describe(path, metadata),
                _ => Err(malformed("the root must be a directory")),
            };
        };
        if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT_PREFIX) {
            return self.add_whiteout(parent, hidden);
        }
        let place = self.place(parent, name, Guess::Parent)?;
        match kind {
            Kind::File { size, extents } => self.add_file(&place, *size, extents, metadata, contents),
            Kind::Directory => {
                if !self.directories.contains_key(place.path.as_os_str()) {
                    self.make_directory(&place)?;
                }
                self.describe(&place.path, metadata)
            }
            Kind::Symlink(target) => {
                self.replace(&place, || fs::symlinkat(target, &place.parent, name))?;
                metadata.apply_to_symlink(place.parent.as_fd(), name)
            }
            Kind::HardLink(target) => self.add_hard_link(&place, target),
            Kind::Fifo => {
                self.replace(&place, || fs::mknodat(&place.parent, name, FileType::Fifo, Mode::empty(), 0))?;
                metadata.apply(self.stack.open_in(OWN, &place.path, OFlags::NONBLOCK)?)
            }
            // No device is ever made, but the entry still replaces what was there.
            Kind::Device => self.make_whiteout(&place),
        }
    }

    pub fn finish(self) -> io::Result<Notes> {
        let unstated = Metadata::unstated();
        for (path, metadata) in &self.directories {
            let directory = self.stack.open_in(OWN, path.as_ref(), OFlags::DIRECTORY)?;
            metadata.as_ref().unwrap_or(&unstated).apply(directory)?;
        }
        let guesses = self.guesses.into_iter().map(|(path, guess)| (path.into(), guess)).collect();
        Ok(Notes { guesses, links_below: self.links_below })
    }

    /// Follows the symlinks in `parent` and makes whatever directories it lacks.
    fn place<'p>(&mut self, parent: &Path, name: &'p OsStr, purpose: Guess) -> io::Result<Place<'p>> {
        let (parent, fd) = match &self.last_parent {
            Some((last, fd)) if last.as_os_str() == parent.as_os_str() => (parent.to_owned(), fd.clone()),
            _ => {
                let parent = self.resolve(parent)?;
                self.make_parents(&parent, purpose)?;
                let fd = Rc::new(self.stack.open_in(OWN, &parent, OFlags::DIRECTORY)?);
                self.last_parent = (purpose == Guess::Parent).then(|| (parent.clone(), fd.clone()));
                (parent, fd)
            }
        };
        let path = parent.join(name);
        check_length(&path)?;
        Ok(Place { parent: fd, name, path })
    }

    fn resolve(&self, directory: &Path) -> io::Result<PathBuf> {
        if self.directories.contains_key(directory.as_os_str()) {
            return Ok(directory.into());
        }
        self.stack.resolve(directory)
    }

    fn make_parents(&mut self, path: &Path, purpose: Guess) -> io::Result<()> {
        let (Some(above), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        let exists = self.directories.contains_key(path.as_os_str());
        let gains_content =
            purpose == Guess::Parent && self.guesses.get(path) == Some(&Guess::WhiteoutParent);
        if exists && !gains_content {
            return Ok(());
        }
        self.make_parents(above, purpose)?;
        if !exists {
            self.budget.spend_entry()?;
            if let Node::File { .. } = self.stack.child(&[OWN], path)? {
                return Err(Errno::NOTDIR.into());
            }
            let parent = Rc::new(self.stack.open_in(OWN, above, OFlags::DIRECTORY)?);
            if self.make_directory(&Place { parent, name, path: path.into() })? {
                self.guesses.entry(path.into()).and_modify(|guess| *guess = Guess::DescribedLate);
                return Ok(());
            }
        }
        self.guesses.insert(path.into(), purpose);
        Ok(())
    }

    /// Returns whether it replaced something. If so, what lower layers have there stays hidden.
    fn make_directory(&mut self, place: &Place) -> io::Result<bool> {
        self.budget.spend_directory(place.path.as_os_str().len() + size_of::<Metadata>())?;
        let mut tries = 0;
        self.replace(place, || {
            tries += 1;
            fs::mkdirat(&place.parent, place.name, Mode::RWXU)
        })?;
        let replaced = tries > 1;
        if replaced {
            make_opaque(self.stack.open_in(OWN, &place.path, OFlags::DIRECTORY)?)?;
        }
        self.directories.insert(place.path.clone().into(), None);
        Ok(replaced)
    }

    fn describe(&mut self, directory: &Path, metadata: &Metadata) -> io::Result<()> {
        let xattr_bytes =
            |(name, value): &(OsString, Vec<u8>)| size_of::<[Vec<u8>; 2]>() + name.len() + value.len();
        self.budget.spend_directory(metadata.xattrs.iter().map(xattr_bytes).sum())?;
        if let Some(guess) = self.guesses.get_mut(directory) {
            *guess = Guess::DescribedLate;
        }
        self.directories.insert(directory.into(), Some(metadata.clone()));
        Ok(())
    }

    /// Runs `create`, and again after removing whatever this layer already had in the way.
    fn replace<T>(
        &mut self,
        place: &Place,
        mut create: impl FnMut() -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        match create() {
            Err(Errno::EXIST) => {}
            other => return Ok(other?),
        }
        if self.directories.remove(place.path.as_os_str()).is_some() {
            // Everything under `a` sorts from `a/` up to `a0`.
            let bound = |last| OsString::from_iter([place.path.as_os_str(), OsStr::new(last)]);
            self.directories.extract_if(bound("/")..bound("0"), |_, _| true).for_each(drop);
            self.last_parent = None;
            // Every part of a path in `directories` is a real directory.
            std::fs::remove_dir_all(self.roots[OWN].join(&place.path))?;
        } else {
            fs::unlinkat(&place.parent, place.name, AtFlags::empty())?;
        }
        Ok(create()?)
    }

    fn add_file(
        &mut self,
        place: &Place,
        size: u64,
        extents: &[Extent],
        metadata: &Metadata,
        contents: &mut impl BufRead,
    ) -> io::Result<()> {
        self.budget.spend_bytes(size)?;
        let (room, stored) = (&self.budget.room, extents.iter().map(|extent| extent.length).sum());
        room.ask(stored)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mode = metadata.mode & self.fresh.st_mode & 0o777;
        let create = || fs::openat(&place.parent, place.name, flags, Mode::from_raw_mode(mode));
        let file = File::from(self.replace(place, create)?);
        for extent in extents {
            let mut writer = EagerWriter::new(&file, extent.offset);
            for_each_chunk(contents, extent.length, |chunk| {
                room.ask(chunk.len() as u64)?;
                writer.write(chunk)
            })?;
        }
        if stored < size {
            file.set_len(size)?;
        }
        if (mode, self.fresh.st_uid, self.fresh.st_gid) == (metadata.mode, metadata.uid, metadata.gid) {
            metadata.apply_xattrs_and_times(file)
        } else {
            metadata.apply(file)
        }
    }

    /// A whiteout removes only what lower layers have, wherever it comes in its own.
    fn add_whiteout(&mut self, parent: &Path, hidden: &[u8]) -> io::Result<()> {
        if matches!(hidden, b"" | b"." | b"..") {
            return Err(malformed("this whiteout names no file"));
        }
        let parent = self.resolve(parent)?;
        if !self.directories.contains_key(parent.as_os_str()) {
            match self.stack.lookup(&parent)?.0 {
                Node::Directory(_) => {}
                Node::Missing if !self.knows_below => {}
                _ => return Ok(()),
            }
        }
        let place = self.place(&parent, OsStr::from_bytes(hidden), Guess::WhiteoutParent)?;
        if hidden == OPAQUE_MARKER {
            return make_opaque(&place.parent);
        }
        match self.stack.child(&[OWN], &place.path)? {
            Node::Missing => self.make_whiteout(&place),
            Node::Directory(_) if self.guesses.get(&place.path) == Some(&Guess::WhiteoutParent) => {
                self.make_whiteout(&place)
            }
            Node::Directory(_) => make_opaque(self.stack.open_in(OWN, &place.path, OFlags::DIRECTORY)?),
            _ => Ok(()),
        }
    }

    fn make_whiteout(&mut self, place: &Place) -> io::Result<()> {
        self.replace(place, || {
            fs::mknodat(&place.parent, place.name, FileType::CharacterDevice, Mode::empty(), 0)
        })?;
        hide_whiteouts(&place.parent)
    }

    fn add_hard_link(&mut self, place: &Place, target: &Path) -> io::Result<()> {
        let missing =
            || malformed(format!("it is a hard link to {target:?}, which is not a file of the image"));
        let (parent, name) = target.parent().zip(target.file_name()).ok_or_else(missing)?;
        let target = self.resolve(parent)?.join(name);
        match self.stack.lookup(&target)? {
            (Node::File { layer: OWN } | Node::Symlink { layer: OWN, .. }, Reached::Path) => {}
            (Node::File { layer } | Node::Symlink { layer, .. }, Reached::Path) => {
                self.copy_up(layer, &target)?
            }
            // The target is a device.
            (Node::Whiteout { layer: OWN }, Reached::Path) => return self.make_whiteout(place),
            (Node::Missing, _) if !self.knows_below => {
                self.links_below = true;
                return Ok(());
            }
            _ => return Err(missing()),
        }
        self.link(place, &target)
    }

    fn link(&mut self, place: &Place, target: &Path) -> io::Result<()> {
        if let Some((parent, name)) = target.parent().zip(target.file_name())
            && place.path != target
        {
            let parent = self.stack.open_in(OWN, parent, OFlags::DIRECTORY)?;
            self.replace(place, || fs::linkat(&parent, name, &place.parent, place.name, AtFlags::empty()))?;
        }
        Ok(())
    }

    /// Copies a lower layer's file here under all its names. Linking to it would change a shared layer.
    fn copy_up(&mut self, layer: usize, path: &Path) -> io::Result<()> {
        let stat = self.stack.stat(layer, path)?;
        let entry = |kind, metadata| Entry { path: path.into(), kind, metadata };
        if let Node::Symlink { target, .. } = self.stack.child(&[layer], path)? {
            self.add(&entry(Kind::Symlink(target), Metadata::from_stat(&stat)), &mut io::empty())?;
        } else {
            let file = File::from(self.stack.open_in(layer, path, OFlags::NONBLOCK)?);
            let size = stat.st_size as u64;
            let (kind, extents) = match FileType::from_raw_mode(stat.st_mode) {
                FileType::Fifo => (Kind::Fifo, Vec::new()),
                _ => holes::extents(&file)
                    .map(|extents| (Kind::File { size, extents: extents.clone() }, extents))?,
            };
            self.add(&entry(kind, Metadata::read(&file)?), &mut BufReader::new(holes::skip(&file, extents)))?;
        }
        if stat.st_nlink == 1 {
            return Ok(());
        }
        if !self.lower_links.contains_key(&layer) {
            self.lower_links.insert(layer, linked_files(&self.roots[layer], self.budget)?);
        }
        let names = self.lower_links.get_mut(&layer).and_then(|links| links.remove(&stat.st_ino));
        for other in names.unwrap_or_default() {
            if let (Node::File { layer: found } | Node::Symlink { layer: found, .. }, Reached::Path) =
                self.stack.lookup(&other)?
                && let Some((parent, name)) = other.parent().zip(other.file_name())
                && found == layer
            {
                let place = self.place(parent, name, Guess::Parent)?;
                self.link(&place, path)?;
            }
        }
        Ok(())
    }
}

/// The names of each inode under `root` that has several.
fn linked_files(root: &Path, budget: &Budget) -> io::Result<HashMap<u64, Vec<PathBuf>>> {
    let mut names = HashMap::<_, Vec<_>>::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(directory) = pending.pop() {
        for entry in std::fs::read_dir(root.join(&directory))? {
            let entry = entry?;
            let (path, metadata) = (directory.join(entry.file_name()), entry.metadata()?);
            if metadata.is_dir() {
                pending.push(path);
            } else if metadata.nlink() > 1 {
                budget.spend_directory(path.as_os_str().len())?;
                names.entry(metadata.ino()).or_default().push(path);
            }
        }
    }
    Ok(names)
}
