//! The process that answers a view's reads.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, BufReader, IoSlice};
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, LockOwner, OpenFlags,
    ReplyAttr, ReplyData, ReplyEntry, ReplyOpen, Request, Session, SessionACL,
};
use hibernal_kernel::mapping;
use memmap2::Mmap;

use super::LARGEST_READ;
use crate::run::Run;
use crate::tree::read_array;

const UNCHANGING: Duration = Duration::from_hours(24);
/// The root is 1.
const FIRST_INODE: u64 = 2;
const MOST_THREADS: usize = 4;

struct Image {
    files: Vec<Indexed>,
    packs: HashMap<u32, Mmap>,
    zeroes: Vec<u8>,
}

struct Indexed {
    name: OsString,
    size: u64,
    runs: Vec<Run>,
}

/// The arguments are the index's directory, and then each pack's place and path. The standard input is
/// the FUSE device.
pub fn serve(arguments: &[OsString]) -> io::Result<()> {
    let (index, packs) = arguments.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut image = Image { files: Vec::new(), packs: HashMap::new(), zeroes: vec![0; LARGEST_READ] };
    for [place, path] in packs.as_chunks().0 {
        image.packs.insert(
            place.to_string_lossy().parse().map_err(io::Error::other)?,
            mapping::cached(path.as_ref())?,
        );
    }
    for entry in fs::read_dir(index)? {
        let entry = entry?;
        let mut index = BufReader::new(File::open(entry.path())?);
        let size = u64::from_le_bytes(read_array(&mut index)?);
        let runs = std::iter::from_fn(|| Run::read(&mut index).transpose()).collect::<io::Result<_>>()?;
        image.files.push(Indexed { name: entry.file_name(), size, runs });
    }
    let mut config = fuser::Config::default();
    config.n_threads = Some(hibernal_api::cores().min(MOST_THREADS));
    // gVisor's kernel reads as another user. Only root can reach the mount.
    Session::from_fd(image, io::stdin().as_fd().try_clone_to_owned()?, SessionACL::All, config)?.run()
}

impl Image {
    fn file(&self, inode: INodeNo) -> Option<&Indexed> {
        self.files.get(inode.0.checked_sub(FIRST_INODE)? as usize)
    }

    fn attributes(&self, ino: INodeNo) -> FileAttr {
        let (kind, size) =
            self.file(ino).map_or((FileType::Directory, 0), |file| (FileType::RegularFile, file.size));
        let time = SystemTime::UNIX_EPOCH;
        let [atime, mtime, ctime, crtime] = [time; 4];
        let [uid, gid, rdev, blksize, flags] = [0; 5];
        FileAttr {
            ino,
            size,
            blocks: 0,
            atime,
            mtime,
            ctime,
            crtime,
            kind,
            perm: 0o500,
            nlink: 1,
            uid,
            gid,
            rdev,
            blksize,
            flags,
        }
    }

    /// The kernel copies straight from these. What no run covers is a hole.
    fn pieces(&self, file: &Indexed, mut start: u64, end: u64) -> Option<Vec<IoSlice<'_>>> {
        let hole = |length: u64| self.zeroes.get(..length as usize).map(IoSlice::new);
        let first = file.runs.partition_point(|run| run.file_offset + u64::from(run.length) <= start);
        let mut pieces = Vec::new();
        for run in file.runs[first..].iter().take_while(|run| run.file_offset < end) {
            let (from, to) = (run.file_offset.max(start), end.min(run.file_offset + u64::from(run.length)));
            let in_pack = |offset: u64| run.pack_offset as usize + (offset - run.file_offset) as usize;
            pieces.push(hole(from - start)?);
            pieces.push(IoSlice::new(self.packs.get(&run.pack)?.get(in_pack(from)..in_pack(to))?));
            start = to;
        }
        pieces.push(hole(end - start)?);
        pieces.retain(|piece| !piece.is_empty());
        Some(pieces)
    }
}

impl Filesystem for Image {
    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.files.iter().position(|file| file.name == name) {
            Some(place) => {
                reply.entry(&UNCHANGING, &self.attributes(INodeNo(FIRST_INODE + place as u64)), Generation(0))
            }
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&UNCHANGING, &self.attributes(inode));
    }

    /// Each page is read once, so the page cache would only be one more copy.
    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_NOFLUSH);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        start: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(file) = self.file(inode) else { return reply.error(Errno::EISDIR) };
        match self.pieces(file, start.min(file.size), file.size.min(start + u64::from(size))) {
            Some(pieces) => reply.data_vectored(&pieces),
            None => reply.error(Errno::EIO),
        }
    }
}
