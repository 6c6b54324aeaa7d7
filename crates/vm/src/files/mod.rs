//! Serving the guest's kernel the shares, as one FUSE file system whose top directory lists them.
//!
//! virtio-fs would need the guest's memory to be shared with its server, and then no clone could map it
//! from a snapshot. The guest's kernel checks permissions, and keeps locks and watches. Writes are not
//! cached, so the host's directories are whole whenever the link is parked.

mod contents;
mod entries;
mod nodes;
mod saving;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::BTreeMap;
use std::path::PathBuf;

use rustix::fs::{self, RenameFlags};
use rustix::io::{Errno, Result};

use self::entries::Listing;
use self::nodes::Nodes;
use self::wire::*;

const LARGEST_TRANSFER: usize = 256 << 10;
pub const LARGEST_REQUEST: usize = LARGEST_TRANSFER + 4096;
const VERSION: [u32; 2] = [7, 33];
/// `ASYNC_READ`, `BIG_WRITES`, `PARALLEL_DIROPS`, `MAX_PAGES` and `HANDLE_KILLPRIV_V2`. Without the last,
/// each write would ask for an attribute first.
const FEATURES: u32 = 1 | 1 << 5 | 1 << 18 | 1 << 22 | 1 << 28;
const MOST_IN_BACKGROUND: u32 = 16;

pub struct Files {
    nodes: Nodes,
    /// By the handles of open directories.
    listings: BTreeMap<u64, Listing>,
    /// The names of shares.
    volatile: Vec<String>,
}

impl Files {
    pub fn new(root: PathBuf, volatile: Vec<String>) -> Self {
        Self { nodes: Nodes::new(root), listings: BTreeMap::new(), volatile }
    }

    /// The reply, if the request takes one.
    pub fn serve(&mut self, message: &[u8]) -> Option<Vec<u8>> {
        let mut request = Request::parse(message).ok()?;
        match request.opcode {
            FORGET => self.nodes.forget(request.node, request.u64s::<1>().ok()?[0]),
            BATCH_FORGET => {
                request.u32s::<2>().ok()?;
                while let Ok([node, lookups]) = request.u64s() {
                    self.nodes.forget(node, lookups);
                }
            }
            // Requests are served in order, so its own has been answered.
            INTERRUPT => {}
            _ => return Some(Reply::seal(self.answer(&mut request), request.unique)),
        }
        None
    }

    fn answer(&mut self, request: &mut Request<'_>) -> Result<Reply> {
        let done = |()| Reply::new();
        match request.opcode {
            INIT => {
                let [_, _, read_ahead, offered] = request.u32s()?;
                let (most, pages) = (LARGEST_TRANSFER as u32, LARGEST_TRANSFER as u32 / 4096);
                let limits = [read_ahead, offered & FEATURES, MOST_IN_BACKGROUND, most, 1, pages];
                Ok(Reply::new().u32s(&VERSION).u32s(&limits).u32s(&[0; 8]))
            }
            STATFS => {
                let it = fs::statvfs(self.nodes.path(request.node)?)?;
                let counts =
                    Reply::new().u64s(&[it.f_blocks, it.f_bfree, it.f_bavail, it.f_files, it.f_ffree]);
                Ok(counts.u32s(&[it.f_bsize, it.f_namemax, it.f_frsize].map(|it| it as u32)).u32s(&[0; 7]))
            }
            LOOKUP => self.look_up(request),
            SYMLINK | MKNOD | MKDIR | CREATE => self.make(request),
            LINK => self.link(request),
            UNLINK | RMDIR => self.remove(request).map(done),
            RENAME => {
                request.u64s().and_then(|[to]| self.rename(request, to, RenameFlags::empty())).map(done)
            }
            RENAME2 => {
                let ([to], [flags, _]) = (request.u64s()?, request.u32s()?);
                self.rename(request, to, RenameFlags::from_bits_retain(flags)).map(done)
            }
            READLINK => Ok(Reply::new().bytes(fs::readlink(self.nodes.path(request.node)?, [])?.as_bytes())),
            OPENDIR => Ok(self.open_directory()),
            READDIR => self.read_directory(request),
            RELEASEDIR => request.u64s().map(|[handle]| drop(self.listings.remove(&handle))).map(done),
            FSYNCDIR => fs::fsync(self.directory(request.node)?).map(done),

            GETATTR => self.attributes(request.node),
            SETATTR => self.set_attributes(request),
            OPEN => request.u32s().and_then(|[flags]| self.open(request.node, flags, Reply::new())),
            READ => self.read(request),
            WRITE => self.write(request),
            FALLOCATE => self.allocate(request).map(done),
            LSEEK => self.seek(request),
            FSYNC => fs::fsync(self.nodes.file(request.node, false)?).map(done),
            RELEASE => self.nodes.release(request.node).map(done),
            GETXATTR | LISTXATTR => self.read_extended(request),
            SETXATTR | REMOVEXATTR => self.change_extended(request).map(done),
            _ => Err(Errno::NOSYS),
        }
    }
}
