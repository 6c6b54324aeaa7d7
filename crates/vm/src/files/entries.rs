//! Requests about the entries of directories.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, RenameFlags, Uid};
use rustix::io::{Errno, Result};

use super::contents::validity;
use super::nodes::{Name, ROOT, SET_ID};
use super::wire::{Attributes, CREATE, MKDIR, RMDIR, Reply, Request, SYMLINK};
use super::{Files, LARGEST_TRANSFER};

const ENTRY_HEADER_BYTES: usize = 24;

/// Each entry's inode number, type and name, as they were when the reading began. The host's own offsets
/// would mean nothing after a restore.
pub type Listing = Vec<(u64, u32, Vec<u8>)>;

impl Files {
    pub(super) fn look_up(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let name = (request.node, request.name()?.to_vec());
        let is_volatile = self.is_volatile(&name)?;
        match self.enter(name) {
            // Node 0 lets the guest remember that there is nothing.
            Err(Errno::NOENT) => Ok(entry(0, !is_volatile, false, &Attributes::default())),
            entered => Ok(entered?.1),
        }
    }

    pub(super) fn make(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let (flags, mode) = match request.opcode {
            SYMLINK => (0, FileType::Symlink.as_raw_mode()),
            MKDIR => (0, request.u32s::<2>()?[0] & 0o7777 | FileType::Directory.as_raw_mode()),
            CREATE => request.u32s().map(|[flags, mode, _, _]| (flags, mode))?,
            _ => (0, request.u32s::<4>()?[0]),
        };
        let name = (request.node, request.name()?.to_vec());
        let path = self.nodes.path_of(&name)?;
        match FileType::from_raw_mode(mode) {
            FileType::Symlink => fs::symlink(request.text()?, &path)?,
            FileType::Directory => fs::mkdir(&path, mode.into())?,
            kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) => {
                fs::mknodat(CWD, &path, kind, mode.into(), 0)?;
            }
            _ => return Err(Errno::PERM),
        }
        let keeps_group = Mode::from(self.nodes.refresh(name.0)?.attributes.mode).contains(Mode::SGID);
        give(&path, mode, request.uid, Some(request.gid).filter(|_| !keeps_group))?;
        let (id, reply) = self.enter(name)?;
        if request.opcode != CREATE {
            return Ok(reply);
        }
        // The guest will hold that there is no such file.
        self.open(id, flags, reply).inspect_err(|_| {
            self.nodes.forget(id, 1);
            let _ = fs::unlink(&path);
        })
    }

    pub(super) fn link(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let ([id], name) = (request.u64s()?, (request.node, request.name()?.to_vec()));
        fs::link(self.nodes.path(id)?, self.nodes.path_of(&name)?)?;
        self.nodes.name(id, name.clone());
        Ok(self.enter(name)?.1)
    }

    pub(super) fn remove(&mut self, request: &mut Request<'_>) -> Result<()> {
        let name = (request.node, request.name()?.to_vec());
        let flags = if request.opcode == RMDIR { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        self.nodes.hold(&name)?;
        fs::unlinkat(CWD, self.nodes.path_of(&name)?, flags)?;
        self.nodes.unname(&name);
        Ok(())
    }

    pub(super) fn rename(&mut self, request: &mut Request<'_>, to: u64, flags: RenameFlags) -> Result<()> {
        let (old, new) = ((request.node, request.name()?.to_vec()), (to, request.name()?.to_vec()));
        if !(RenameFlags::EXCHANGE | RenameFlags::NOREPLACE).contains(flags) {
            return Err(Errno::INVAL);
        }
        self.nodes.hold(&new)?;
        fs::renameat_with(CWD, self.nodes.path_of(&old)?, CWD, self.nodes.path_of(&new)?, flags)?;
        let (moved, displaced) = (self.nodes.unname(&old), self.nodes.unname(&new));
        let displaced = displaced.filter(|_| flags.contains(RenameFlags::EXCHANGE));
        for (id, name) in [moved.zip(Some(new)), displaced.zip(Some(old))].into_iter().flatten() {
            self.nodes.name(id, name);
        }
        Ok(())
    }

    pub(super) fn open_directory(&mut self) -> Reply {
        let handle = self.listings.last_key_value().map_or(1, |(last, _)| last + 1);
        self.listings.insert(handle, Listing::new());
        Reply::new().u64s(&[handle, 0])
    }

    pub(super) fn read_directory(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let ([handle, offset], [size]) = (request.u64s()?, request.u32s()?);
        if offset == 0 || self.listings.get(&handle).ok_or(Errno::BADF)?.is_empty() {
            let listing = self.list(request.node)?;
            *self.listings.get_mut(&handle).ok_or(Errno::BADF)? = listing;
        }
        let mut reply = Reply::new();
        for (next, (ino, kind, name)) in (1..).zip(&self.listings[&handle]).skip(offset as usize) {
            let padded = name.len().next_multiple_of(8);
            if reply.payload_bytes() + ENTRY_HEADER_BYTES + padded > LARGEST_TRANSFER.min(size as usize) {
                break;
            }
            reply = reply.u64s(&[*ino, next]).u32s(&[name.len() as u32, *kind]).bytes(name);
            reply = reply.bytes(&[0; 8][..padded - name.len()]);
        }
        Ok(reply)
    }

    pub(super) fn directory(&self, id: u64) -> Result<OwnedFd> {
        fs::open(self.nodes.path(id)?, OFlags::DIRECTORY | OFlags::NOFOLLOW, Mode::empty())
    }

    fn list(&self, id: u64) -> Result<Listing> {
        let directory = self.directory(id)?;
        let device = fs::fstat(&directory)?.st_dev;
        let describe = |entry: fs::DirEntry| {
            let name = (id, entry.file_name().to_bytes().to_vec());
            let kind = Some(entry.file_type()).filter(|kind| *kind != FileType::Unknown);
            (
                self.nodes.ino(&name, (device, entry.ino())),
                kind.map_or(0, |it| it.as_raw_mode() >> 12),
                name.1,
            )
        };
        fs::Dir::new(directory)?.map(|entry| entry.map(describe)).collect()
    }

    fn is_volatile(&mut self, (parent, name): &Name) -> Result<bool> {
        let is_listed = *parent == ROOT && self.volatile.iter().any(|share| share.as_bytes() == name);
        Ok(is_listed || self.nodes.get(*parent)?.is_volatile)
    }

    fn enter(&mut self, name: Name) -> Result<(u64, Reply)> {
        let is_volatile = self.is_volatile(&name)?;
        let id = self.nodes.look_up(name, is_volatile)?;
        let node = self.nodes.get(id)?;
        Ok((id, entry(id, !is_volatile, node.is_settled(), &node.attributes)))
    }
}

fn entry(id: u64, name_lasts: bool, attributes_last: bool, attributes: &Attributes) -> Reply {
    Reply::new().u64s(&[id, 0, validity(name_lasts), validity(attributes_last), 0]).attributes(attributes)
}

/// Makes what has just been created its creator's.
pub fn give(path: &Path, mode: u32, uid: u32, gid: Option<u32>) -> Result<()> {
    let (uid, gid) = (Uid::from_raw_unchecked(uid), gid.map(Gid::from_raw_unchecked));
    match fs::chownat(CWD, path, Some(uid), gid, AtFlags::SYMLINK_NOFOLLOW) {
        // Some external volumes have one owner for everything.
        Err(Errno::PERM) => Ok(()),
        // A change of owner clears these.
        Ok(()) if mode & SET_ID != 0 && FileType::from_raw_mode(mode).is_file() => {
            fs::chmod(path, mode.into())
        }
        given => given,
    }
}
