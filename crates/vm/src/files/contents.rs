//! Requests about one file's data and attributes.

use std::fs::File;
use std::io::IoSlice;

use rustix::buffer::spare_capacity;
use rustix::fs::{
    self, AtFlags, CWD, FallocateFlags, FileType, Gid, Mode, OFlags, SeekFrom, Timespec, Timestamps, Uid,
    XattrFlags,
};
use rustix::io::{Errno, ReadWriteFlags, Result};

use super::wire::{GETXATTR, Reply, Request, SETXATTR};
use super::{Files, LARGEST_TRANSFER};

const FOREVER_SECONDS: u64 = 1 << 30;
const KEEP_CACHE: u32 = 2;
const LARGEST_XATTR: usize = 64 << 10;
const SEEK_DATA: u32 = 3;
const WRITE_FROM_CACHE: u32 = 1;
const WRITE_DROPS_SET_ID: u32 = 4;

const SET_MODE: u32 = 1;
const SET_UID: u32 = 1 << 1;
const SET_GID: u32 = 1 << 2;
const SET_SIZE: u32 = 1 << 3;
const SET_ACCESSED: u32 = 1 << 4;
const SET_MODIFIED: u32 = 1 << 5;
const DROP_SET_ID: u32 = 1 << 11;

/// How many seconds the guest may remember something.
pub fn validity(lasts: bool) -> u64 {
    if lasts { FOREVER_SECONDS } else { 0 }
}

impl Files {
    pub(super) fn attributes(&mut self, id: u64) -> Result<Reply> {
        let node = self.nodes.refresh(id)?;
        Ok(Reply::new().u64s(&[validity(node.is_settled()), 0]).attributes(&node.attributes))
    }

    pub(super) fn set_attributes(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let (id, [wanted, _]) = (request.node, request.u32s()?);
        let [_, size, _, accessed, modified, _] = request.u64s()?;
        let [accessed_nanos, modified_nanos, _, mode, _, uid, gid] = request.u32s()?;
        let wants = |change: u32| wanted & change != 0;
        if wants(SET_SIZE) {
            let file = self.nodes.file(id, true)?;
            fs::ftruncate(&file, size)?;
            if wants(DROP_SET_ID) {
                drop_set_id(&file)?;
            }
        }
        // By name if it has one: a descriptor for reading may be of an overlay's lower file.
        let path = self.nodes.path(id);
        let nameless = self.nodes.get(id)?.file.clone().filter(|_| path.is_err());
        if wants(SET_UID | SET_GID) {
            let uid = wants(SET_UID).then(|| Uid::from_raw_unchecked(uid));
            let gid = wants(SET_GID).then(|| Gid::from_raw_unchecked(gid));
            match &nameless {
                Some(file) => fs::fchown(file, uid, gid)?,
                None => fs::chownat(CWD, path.clone()?, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?,
            }
        }
        if wants(SET_MODE) {
            match &nameless {
                Some(file) => fs::fchmod(file, mode.into())?,
                None if self.nodes.get(id)?.attributes.kind() == FileType::Symlink => {
                    return Err(Errno::NOTSUP);
                }
                None => fs::chmod(path.clone()?, mode.into())?,
            }
        }
        if wants(SET_ACCESSED | SET_MODIFIED) {
            let time = |change, seconds: u64, nanos: u32| Timespec {
                tv_sec: seconds as i64,
                tv_nsec: if wants(change) { nanos.into() } else { fs::UTIME_OMIT },
            };
            let times = Timestamps {
                last_access: time(SET_ACCESSED, accessed, accessed_nanos),
                last_modification: time(SET_MODIFIED, modified, modified_nanos),
            };
            match &nameless {
                Some(file) => fs::futimens(file, &times)?,
                None => fs::utimensat(CWD, path?, &times, AtFlags::SYMLINK_NOFOLLOW)?,
            }
        }
        self.attributes(id)
    }

    /// All who open a node share one descriptor, so there are no handles.
    pub(super) fn open(&mut self, id: u64, flags: u32, reply: Reply) -> Result<Reply> {
        self.nodes.get(id)?.opens += 1;
        let to_write = OFlags::from_bits_retain(flags).intersects(OFlags::WRONLY | OFlags::RDWR);
        if let Err(error) = self.nodes.file(id, to_write) {
            return self.nodes.release(id).and(Err(error));
        }
        let node = self.nodes.refresh(id)?;
        let is_settled = node.is_settled();
        let last = std::mem::replace(&mut node.version, (node.attributes.size, node.attributes.times[1]));
        // Its other links may have been written to and removed since.
        let was_settled = !std::mem::replace(&mut node.was_unsettled, !is_settled);
        let is_as_cached = (is_settled && was_settled) || last == node.version;
        Ok(reply.u64s(&[0]).u32s(&[if is_as_cached { KEEP_CACHE } else { 0 }, 0]))
    }

    pub(super) fn read(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let ([_, offset], [size]) = (request.u64s()?, request.u32s()?);
        let mut data = vec![0; LARGEST_TRANSFER.min(size as usize)];
        let length = rustix::io::pread(self.nodes.file(request.node, false)?, &mut data[..], offset)?;
        Ok(Reply::new().bytes(&data[..length]))
    }

    pub(super) fn write(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let ([_, offset], [size, flags, _, _, open_flags, _]) = (request.u64s()?, request.u32s()?);
        // The guest appends where it last saw the end, which another link or writer may have moved.
        let appends =
            OFlags::from_bits_retain(open_flags).contains(OFlags::APPEND) && flags & WRITE_FROM_CACHE == 0;
        let how = if appends { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        let file = self.nodes.file(request.node, true)?;
        if flags & WRITE_DROPS_SET_ID != 0 {
            drop_set_id(&file)?;
        }
        // The guest takes a short write for `EIO`, so the rest is tried for the true reason.
        let (data, mut written) = (request.bytes(size as usize)?, 0);
        while written < data.len() {
            // An offset of all ones would mean the descriptor's own.
            let at = offset.saturating_add(written as u64).min(i64::MAX as u64);
            written += rustix::io::pwritev2(&file, &[IoSlice::new(&data[written..])], at, how)?;
        }
        Ok(Reply::new().u32s(&[size, 0]))
    }

    pub(super) fn allocate(&mut self, request: &mut Request<'_>) -> Result<()> {
        let ([_, offset, length], [mode]) = (request.u64s()?, request.u32s()?);
        fs::fallocate(
            self.nodes.file(request.node, true)?,
            FallocateFlags::from_bits_retain(mode),
            offset,
            length,
        )
    }

    pub(super) fn seek(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let ([_, offset], [whence]) = (request.u64s()?, request.u32s()?);
        let to = if whence == SEEK_DATA { SeekFrom::Data(offset) } else { SeekFrom::Hole(offset) };
        Ok(Reply::new().u64s(&[fs::seek(self.nodes.file(request.node, false)?, to)?]))
    }

    pub(super) fn read_extended(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let ([room, _], mut found) = (request.u32s()?, Vec::with_capacity(LARGEST_XATTR));
        let is_shown = |name: &[u8]| name.starts_with(b"user.") || name.starts_with(b"security.capability");
        // One that has lost its name has lost these too.
        let path = self.nodes.path(request.node);
        if request.opcode == GETXATTR {
            let name = Some(request.text()?).filter(|name| is_shown(name)).ok_or(Errno::NODATA)?;
            fs::lgetxattr(path.or(Err(Errno::NODATA))?, name, spare_capacity(&mut found))?;
        } else if let Ok(path) = path {
            fs::llistxattr(path, spare_capacity(&mut found))?;
            found = found
                .split_inclusive(|it| *it == 0)
                .filter(|name| is_shown(name))
                .flatten()
                .copied()
                .collect();
        }
        match room as usize {
            0 => Ok(Reply::new().u32s(&[found.len() as u32, 0])),
            room if room < found.len() => Err(Errno::RANGE),
            _ => Ok(Reply::new().bytes(&found)),
        }
    }

    /// Any other than a user's would mean something to the host.
    pub(super) fn change_extended(&mut self, request: &mut Request<'_>) -> Result<()> {
        let setting = (request.opcode == SETXATTR).then(|| request.u32s()).transpose()?;
        let name = Some(request.text()?).filter(|name| name.starts_with(b"user.")).ok_or(Errno::NOTSUP)?;
        let path = self.nodes.path(request.node)?;
        let Some([size, flags]) = setting else { return fs::lremovexattr(path, name) };
        fs::lsetxattr(path, name, request.bytes(size as usize)?, XattrFlags::from_bits_retain(flags))
    }
}

/// As the kernel does when an unprivileged user changes a file.
fn drop_set_id(file: &File) -> Result<()> {
    let mode = Mode::from(fs::fstat(file)?.st_mode);
    let dropped = if mode.contains(Mode::XGRP) { Mode::SUID | Mode::SGID } else { Mode::SUID };
    if mode.intersects(dropped) { fs::fchmod(file, mode - dropped) } else { Ok(()) }
}
