//! Lower directories seen as overlayfs merges them, without a mount.
//!
//! The kernel never follows an image's symlink for us: links are read and resolved here, within the
//! image, and every path is opened beneath a layer's root with symlinks forbidden.

use std::{
    ffi::OsString,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStringExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{self, FileType, Mode, OFlags, ResolveFlags, Stat, XattrFlags},
    io::Errno,
};

use crate::{archive::check_length, error::malformed, limits};

const OPAQUE: &str = "trusted.overlay.opaque";

/// Layers are numbered from the top.
pub struct Stack(Vec<OwnedFd>);

pub enum Node {
    Missing,
    Whiteout {
        layer: usize,
    },
    /// The layers that merge here, top first.
    Directory(Vec<usize>),
    Symlink {
        layer: usize,
        target: PathBuf,
    },
    /// A regular file or a FIFO.
    File {
        layer: usize,
    },
}

impl Stack {
    pub fn open<'a>(top_first: impl IntoIterator<Item = &'a Path>) -> io::Result<Self> {
        let open = |path| Ok(fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?);
        top_first.into_iter().map(open).collect::<io::Result<_>>().map(Self)
    }

    pub fn open_in(&self, layer: usize, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        fs::openat2(
            &self.0[layer],
            path,
            flags,
            Mode::empty(),
            ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
        )
    }

    pub fn stat(&self, layer: usize, path: &Path) -> rustix::io::Result<Stat> {
        fs::fstat(self.open_in(layer, path, OFlags::PATH)?)
    }

    /// The layers that show at all. Overlayfs ignores an opaque root, so those under one must be left out.
    pub fn visible(&self) -> io::Result<Vec<usize>> {
        match self.child(&Vec::from_iter(0..self.0.len()), Path::new(""))? {
            Node::Directory(layers) => Ok(layers),
            _ => Ok(Vec::new()),
        }
    }

    /// What is at `path`, given the layers that merge in its parent.
    pub fn child(&self, parent_layers: &[usize], path: &Path) -> io::Result<Node> {
        let mut merged = Vec::new();
        for &layer in parent_layers {
            let handle = match self.open_in(layer, path, OFlags::PATH) {
                Err(Errno::NOENT) => continue,
                other => other?,
            };
            match FileType::from_raw_mode(fs::fstat(&handle)?.st_mode) {
                FileType::Directory => merged.push(layer),
                _ if !merged.is_empty() => break,
                FileType::CharacterDevice => return Ok(Node::Whiteout { layer }),
                FileType::Symlink => {
                    let target = OsString::from_vec(fs::readlinkat(&handle, "", Vec::new())?.into_bytes());
                    return Ok(Node::Symlink { layer, target: target.into() });
                }
                _ => return Ok(Node::File { layer }),
            }
            if parent_layers.last() != Some(&layer)
                && is_opaque(self.open_in(layer, path, OFlags::DIRECTORY)?)?
            {
                break;
            }
        }
        Ok(if merged.is_empty() { Node::Missing } else { Node::Directory(merged) })
    }

    /// What is at `path`, following no symlink. If something blocks the way, that is what is found.
    pub fn lookup(&self, path: &Path) -> io::Result<(Node, Reached)> {
        let mut node = Node::Directory(self.visible()?);
        let mut walked = PathBuf::new();
        for name in path {
            let Node::Directory(layers) = &node else { return Ok((node, Reached::Ancestor)) };
            walked.push(name);
            node = self.child(layers, &walked)?;
        }
        Ok((node, Reached::Path))
    }

    /// Follows every symlink in `path`, as a process whose root is the image would. Parts may be missing.
    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let mut pending: Vec<OsString> = path.iter().rev().map(Into::into).collect();
        let mut resolved = PathBuf::new();
        // The layers that merge at the root, and at each part of `resolved`.
        let mut levels = vec![self.visible()?];
        let (mut hops, mut parts) = (0, 0);
        while let Some(name) = pending.pop() {
            if name == "/" {
                resolved.clear();
                levels.truncate(1);
            } else if name == ".." {
                if resolved.pop() {
                    levels.pop();
                }
            } else if name != "." {
                resolved.push(name);
                check_length(&resolved)?;
                match self.child(&levels[levels.len() - 1], &resolved)? {
                    Node::Directory(layers) => levels.push(layers),
                    Node::Symlink { .. } if hops == limits::SYMLINK_HOPS => {
                        return Err(malformed("its symlinks form a loop"));
                    }
                    Node::Symlink { target, .. } => {
                        hops += 1;
                        parts += target.iter().count();
                        if parts > limits::SYMLINK_PARTS {
                            let limit = limits::SYMLINK_PARTS;
                            return Err(malformed(format!(
                                "its symlinks are over the limit of {limit} parts"
                            )));
                        }
                        resolved.pop();
                        pending.extend(target.iter().rev().map(Into::into));
                    }
                    _ => levels.push(Vec::new()),
                }
            }
        }
        Ok(resolved)
    }
}

#[derive(PartialEq)]
pub enum Reached {
    Path,
    Ancestor,
}

fn is_opaque(directory: impl AsFd) -> io::Result<bool> {
    match fs::fgetxattr(directory, OPAQUE, &mut [0; 1]) {
        Ok(_) => Ok(true),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

pub fn make_opaque(directory: impl AsFd) -> io::Result<()> {
    Ok(fs::fsetxattr(directory, OPAQUE, b"y", XattrFlags::empty())?)
}

/// Overlayfs lists the whiteouts of a directory that merges with no other, unless it carries this mark.
pub fn hide_whiteouts(directory: impl AsFd) -> io::Result<()> {
    Ok(fs::fsetxattr(directory, "trusted.overlay.origin", b"", XattrFlags::empty())?)
}
