//! The messages of FUSE, as `<linux/fuse.h>` lays them out.

use rustix::fs::{FileType, Stat};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

pub const LOOKUP: u32 = 1;
pub const FORGET: u32 = 2;
pub const GETATTR: u32 = 3;
pub const SETATTR: u32 = 4;
pub const READLINK: u32 = 5;
pub const SYMLINK: u32 = 6;
pub const MKNOD: u32 = 8;
pub const MKDIR: u32 = 9;
pub const UNLINK: u32 = 10;
pub const RMDIR: u32 = 11;
pub const RENAME: u32 = 12;
pub const LINK: u32 = 13;
pub const OPEN: u32 = 14;
pub const READ: u32 = 15;
pub const WRITE: u32 = 16;
pub const STATFS: u32 = 17;
pub const RELEASE: u32 = 18;
pub const FSYNC: u32 = 20;
pub const SETXATTR: u32 = 21;
pub const GETXATTR: u32 = 22;
pub const LISTXATTR: u32 = 23;
pub const REMOVEXATTR: u32 = 24;
pub const INIT: u32 = 26;
pub const OPENDIR: u32 = 27;
pub const READDIR: u32 = 28;
pub const RELEASEDIR: u32 = 29;
pub const FSYNCDIR: u32 = 30;
pub const CREATE: u32 = 35;
pub const INTERRUPT: u32 = 36;
pub const BATCH_FORGET: u32 = 42;
pub const FALLOCATE: u32 = 43;
pub const RENAME2: u32 = 45;
pub const LSEEK: u32 = 46;

const REPLY_HEADER_BYTES: usize = 16;

/// Its fields are read in order. One that is cut short is `EINVAL`.
pub struct Request<'a> {
    pub opcode: u32,
    pub unique: u64,
    pub node: u64,
    pub uid: u32,
    pub gid: u32,
    rest: &'a [u8],
}

impl<'a> Request<'a> {
    pub fn parse(message: &'a [u8]) -> Result<Self> {
        let mut it = Self { opcode: 0, unique: 0, node: 0, uid: 0, gid: 0, rest: message };
        [_, it.opcode] = it.u32s()?;
        [it.unique, it.node] = it.u64s()?;
        [it.uid, it.gid, _, _] = it.u32s()?;
        Ok(it)
    }

    pub fn u32s<const N: usize>(&mut self) -> Result<[u32; N]> {
        let fields = self.bytes(N * 4)?.as_chunks().0;
        Ok(std::array::from_fn(|index| u32::from_le_bytes(fields[index])))
    }

    pub fn u64s<const N: usize>(&mut self) -> Result<[u64; N]> {
        let fields = self.bytes(N * 8)?.as_chunks().0;
        Ok(std::array::from_fn(|index| u64::from_le_bytes(fields[index])))
    }

    pub fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..length).ok_or(Errno::INVAL)
    }

    pub fn text(&mut self) -> Result<&'a [u8]> {
        let length = self.rest.iter().position(|byte| *byte == 0).ok_or(Errno::INVAL)?;
        Ok(&self.bytes(length + 1)?[..length])
    }

    /// That of one entry in a directory.
    pub fn name(&mut self) -> Result<&'a [u8]> {
        Some(self.text()?)
            .filter(|it| !matches!(*it, b"" | b"." | b"..") && !it.contains(&b'/'))
            .ok_or(Errno::INVAL)
    }
}

pub struct Reply(Vec<u8>);

impl Reply {
    pub fn new() -> Self {
        Self(vec![0; REPLY_HEADER_BYTES])
    }

    pub fn u32s(mut self, fields: &[u32]) -> Self {
        self.0.extend(fields.iter().flat_map(|field| field.to_le_bytes()));
        self
    }

    pub fn u64s(mut self, fields: &[u64]) -> Self {
        self.0.extend(fields.iter().flat_map(|field| field.to_le_bytes()));
        self
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub fn attributes(self, it: &Attributes) -> Self {
        let [seconds, nanos] = [it.times.map(|time| time.0 as u64), it.times.map(|time| time.1.into())];
        let sizes = self.u64s(&[it.ino, it.size, it.blocks]).u64s(&seconds);
        sizes.u32s(&nanos.map(|it| it as u32)).u32s(&[it.mode, it.links, it.uid, it.gid, 0, 4096, 0])
    }

    pub fn payload_bytes(&self) -> usize {
        self.0.len() - REPLY_HEADER_BYTES
    }

    pub fn seal(outcome: Result<Self>, unique: u64) -> Vec<u8> {
        let error = outcome.as_ref().map_or_else(|error| -error.raw_os_error(), |_| 0);
        let mut message = outcome.unwrap_or_else(|_| Self::new()).0;
        let header = Self(Vec::new()).u32s(&[message.len() as u32, error as u32]).u64s(&[unique]);
        message[..REPLY_HEADER_BYTES].copy_from_slice(&header.0);
        message
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Attributes {
    pub ino: u64,
    pub size: u64,
    pub blocks: u64,
    /// Of access, modification and change.
    pub times: [(i64, u32); 3],
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
}

impl Attributes {
    pub fn of(stat: &Stat, ino: u64) -> Self {
        Self {
            ino,
            size: stat.st_size as u64,
            blocks: stat.st_blocks as u64,
            times: [
                (stat.st_atime, stat.st_atime_nsec as u32),
                (stat.st_mtime, stat.st_mtime_nsec as u32),
                (stat.st_ctime, stat.st_ctime_nsec as u32),
            ],
            mode: stat.st_mode,
            links: stat.st_nlink as _,
            uid: stat.st_uid,
            gid: stat.st_gid,
        }
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }
}
