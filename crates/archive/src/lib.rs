//! Writes a file or tree as a GNU tar archive, in pieces. `tar::Builder` would respell links, refuse some
//! long names that are not UTF-8, and close an archive that has failed as if it were whole.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, ReadDir};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tar::{EntryType, Header};

const BLOCK_BYTES: u64 = 512;

/// Where an archive goes.
pub trait Sink {
    const PIECE_BYTES: usize;

    fn send(&mut self, piece: Vec<u8>) -> io::Result<()>;

    /// It is a socket or a device.
    fn leave_out(&mut self, _path: &Path) {}
}

struct Packer<S> {
    sink: S,
    /// Zeroed beyond `filled`.
    piece: Vec<u8>,
    filled: usize,
    /// The first name of each file that has several, by device and inode.
    linked: HashMap<(u64, u64), PathBuf>,
}

/// `name` is the root's in the archive; with an empty one it holds only what is inside. An error names
/// its file. What is removed meanwhile is left out.
pub fn pack<S: Sink>(root: &Path, name: &Path, sink: S) -> io::Result<()> {
    let about = |path: &Path, error: io::Error| io::Error::new(error.kind(), format!("{path:?}: {error}"));
    let mut packer = Packer { sink, piece: vec![0; S::PIECE_BYTES], filled: 0, linked: HashMap::new() };
    let top = fs::symlink_metadata(root).and_then(|found| packer.add(root, name, &found));
    let mut open = Vec::from_iter(top.map_err(|error| about(root, error))?.map(|it| (it, name.to_owned())));
    while let Some((entries, directory)) = open.last_mut() {
        let Some(entry) = entries.next().transpose().map_err(|error| about(directory, error))? else {
            open.pop();
            continue;
        };
        let (path, name) = (entry.path(), directory.join(entry.file_name()));
        match entry.metadata().and_then(|found| packer.add(&path, &name, &found)) {
            Ok(entries) => open.extend(entries.map(|entries| (entries, name))),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(about(&path, error)),
        }
    }
    packer.copy(io::repeat(0), 2 * BLOCK_BYTES)?;
    packer.piece.truncate(packer.filled);
    packer.sink.send(packer.piece)
}

impl<S: Sink> Packer<S> {
    /// Returns a directory's entries. Nothing is written of a file that is not found.
    fn add(&mut self, path: &Path, name: &Path, found: &Metadata) -> io::Result<Option<ReadDir>> {
        let (kind, inode, none) = (found.file_type(), (found.dev(), found.ino()), Path::new(""));
        let entries = kind.is_dir().then(|| fs::read_dir(path)).transpose()?;
        if let Some(first) = self.linked.get(&inode).cloned() {
            self.describe(EntryType::Link, name, &first, found)?;
        } else if kind.is_file() {
            // It may have become something else since it was looked at.
            let file =
                File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
            self.describe(EntryType::Regular, name, none, found)?;
            self.copy(file, found.len()).map_err(|error| match error.kind() {
                ErrorKind::UnexpectedEof => io::Error::other("it shrank while it was read"),
                _ => error,
            })?;
            self.linked.extend((found.nlink() > 1).then(|| (inode, name.to_owned())));
        } else if kind.is_symlink() {
            self.describe(EntryType::Symlink, name, &fs::read_link(path)?, found)?;
        } else if kind.is_fifo() {
            self.describe(EntryType::Fifo, name, none, found)?;
        } else if !kind.is_dir() {
            self.sink.leave_out(path);
        } else if name != none {
            self.describe(EntryType::Directory, name, none, found)?;
        }
        Ok(entries)
    }

    fn describe(&mut self, kind: EntryType, name: &Path, target: &Path, found: &Metadata) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_mode(found.mode() & 0o7777);
        header.set_uid(found.uid().into());
        header.set_gid(found.gid().into());
        header.set_mtime(found.mtime().try_into().unwrap_or(0));
        self.name(&mut header.as_old_mut().name, EntryType::GNULongName, name)?;
        self.name(&mut header.as_old_mut().linkname, EntryType::GNULongLink, target)?;
        self.header(header, kind, if kind.is_file() { found.len() } else { 0 })
    }

    /// One that is too long for its field goes first, as an entry of the kind `long`.
    fn name(&mut self, field: &mut [u8], long: EntryType, name: &Path) -> io::Result<()> {
        let name = name.as_os_str().as_bytes();
        let fitting = name.len().min(field.len());
        field[..fitting].copy_from_slice(&name[..fitting]);
        if name.len() > fitting {
            let (mut header, length) = (Header::new_gnu(), name.len() as u64 + 1);
            header.set_path("@LongLink")?;
            self.header(header, long, length)?;
            self.copy(name.chain(io::repeat(0)), length)?;
        }
        Ok(())
    }

    fn header(&mut self, mut header: Header, kind: EntryType, size: u64) -> io::Result<()> {
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        self.copy(&header.as_bytes()[..], BLOCK_BYTES)
    }

    /// Straight into the pieces, and then zeros up to a whole block.
    fn copy(&mut self, mut source: impl Read, length: u64) -> io::Result<()> {
        let mut done = 0;
        while done < length.next_multiple_of(BLOCK_BYTES) {
            if self.filled == S::PIECE_BYTES {
                self.sink.send(std::mem::replace(&mut self.piece, vec![0; S::PIECE_BYTES]))?;
                self.filled = 0;
            }
            let step =
                (length.next_multiple_of(BLOCK_BYTES) - done).min((S::PIECE_BYTES - self.filled) as u64);
            let real = step.min(length.saturating_sub(done));
            source.read_exact(&mut self.piece[self.filled..][..real as usize])?;
            (done, self.filled) = (done + step, self.filled + step as usize);
        }
        Ok(())
    }
}
