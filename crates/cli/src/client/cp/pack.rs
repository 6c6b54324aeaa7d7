//! Writes a file or tree as a GNU tar archive. `tar::Builder` would respell links, refuse some long names
//! that are not UTF-8, and close an archive that has failed as if it were whole.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tar::{EntryType, Header};

use super::remote::bytes;
use crate::client::chunks::Chunks;
use crate::client::output::note;

const BLOCK: [u8; 512] = [0; 512];

pub fn can_pack(metadata: &Metadata) -> bool {
    metadata.is_file() || metadata.is_dir() || metadata.is_symlink()
}

/// With an empty `name`, it holds the contents of `root`.
pub fn write(root: &Path, name: impl AsRef<Path>, out: &mut Chunks) -> Result<()> {
    let mut packer = Packer { out, linked: HashMap::new() };
    packer.tree(root, name.as_ref())?;
    Ok(packer.out.write_all(&[BLOCK, BLOCK].concat())?)
}

struct Packer<'a> {
    out: &'a mut Chunks,
    /// The first name of each file that has several, by device and inode.
    linked: HashMap<(u64, u64), PathBuf>,
}

impl Packer<'_> {
    fn tree(&mut self, path: &Path, name: &Path) -> Result<()> {
        let failed = || format!("cannot read {}", path.display());
        let metadata = fs::symlink_metadata(path).with_context(failed)?;
        if !can_pack(&metadata) {
            note(format_args!("warning: left out {}, which is a socket, FIFO or device", path.display()));
        } else if name != "" {
            self.entry(path, name, &metadata).with_context(failed)?;
        }
        if metadata.is_dir() {
            for child in fs::read_dir(path).with_context(failed)? {
                let child = child.with_context(failed)?;
                self.tree(&child.path(), &name.join(child.file_name()))?;
            }
        }
        Ok(())
    }

    fn entry(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> Result<()> {
        let identity = (metadata.dev(), metadata.ino());
        if metadata.is_dir() {
            self.header(EntryType::Directory, name, "".as_ref(), metadata)
        } else if metadata.is_symlink() {
            self.header(EntryType::Symlink, name, &fs::read_link(path)?, metadata)
        } else if let Some(first) = self.linked.get(&identity).cloned() {
            self.header(EntryType::Link, name, &first, metadata)
        } else {
            if metadata.nlink() > 1 {
                self.linked.insert(identity, name.into());
            }
            let file = File::open(path)?;
            self.header(EntryType::Regular, name, "".as_ref(), metadata)?;
            self.contents(file, metadata.len())
        }
    }

    fn header(&mut self, kind: EntryType, name: &Path, target: &Path, metadata: &Metadata) -> Result<()> {
        let mut header = new_header(kind, if kind.is_file() { metadata.len() } else { 0 });
        header.set_mode(metadata.mode() & 0o7777);
        header.set_uid(metadata.uid().into());
        header.set_gid(metadata.gid().into());
        header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
        self.name(&mut header.as_old_mut().name, EntryType::GNULongName, name)?;
        self.name(&mut header.as_old_mut().linkname, EntryType::GNULongLink, target)?;
        self.put(header)
    }

    /// One that is too long for its field goes first, as an entry of the kind `long`.
    fn name(&mut self, field: &mut [u8], long: EntryType, name: &Path) -> Result<()> {
        let mut name = bytes(name);
        let length = name.len().min(field.len());
        field[..length].copy_from_slice(&name[..length]);
        if name.len() > length {
            name.push(0);
            let mut header = new_header(long, name.len() as u64);
            header.set_path("@LongLink")?;
            self.put(header)?;
            self.contents(&name[..], name.len() as u64)?;
        }
        Ok(())
    }

    fn put(&mut self, mut header: Header) -> Result<()> {
        header.set_cksum();
        Ok(self.out.write_all(header.as_bytes())?)
    }

    fn contents(&mut self, source: impl Read, length: u64) -> Result<()> {
        ensure!(self.out.append(source.take(length))? == length, "it shrank while it was read");
        let padding = length.next_multiple_of(BLOCK.len() as u64) - length;
        Ok(self.out.write_all(&BLOCK[..padding as usize])?)
    }
}

fn new_header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header
}
