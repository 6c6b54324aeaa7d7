//! What both APIs do with files. All are read and written as this process's own user.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use hibernal_guest::call::{Call, cancelled};
use hibernal_guest::failure::{self, About, Code};
use hibernal_guest::files;
use hibernal_guest::files::place::{DEFAULT_MODE, Occupant, Owner, Replacement, make_directory};
use hibernal_guest::proto::{Chunk, FileKind, ReadFileRequest, RemoveFileRequest};
use hibernal_rest::{Result, text};
use prost_types::Timestamp;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tokio::sync::mpsc;

use crate::Workspace;
use crate::beneath::{Link, Place, Root};
use crate::guest::status;

/// A list is sorted, and is one reply.
const MOST_ENTRIES: usize = 200_000;
/// Of an upload, between its connection and its file.
const PIECES_IN_FLIGHT: usize = 4;

pub struct Entry {
    pub name: String,
    pub size: i64,
    /// `file` or `directory`: clients know no other.
    pub kind: &'static str,
    pub modified: Timestamp,
    pub mode: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Writing {
    /// It shows all at once, or never.
    Whole(Occupant),
    Append,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transfer {
    Move,
    Copy,
}

impl Workspace {
    /// Does something, on a thread, to the place that a path leads to.
    pub fn at<T: Send + 'static, J: FnOnce(&Root, &mut Place) -> failure::Result<T> + Send + 'static>(
        self: &Arc<Self>,
        path: PathBuf,
        last: Link,
        job: J,
    ) -> impl Future<Output = Result<T>> + use<T, J> {
        let this = self.clone();
        self.guest.run(move || {
            let mut place = this.root.find(&path, last)?;
            let outcome = job(&this.root, &mut place);
            place.explain(outcome)
        })
    }

    pub async fn find(self: &Arc<Self>, path: PathBuf) -> Result<Place> {
        let this = self.clone();
        self.guest.run(move || this.root.find(&path, Link::Follow)).await
    }

    /// A file's length and contents. The length is 0 if it is not known ahead, as for those under /proc.
    pub async fn read(&self, place: Place) -> Result<(u64, impl Stream<Item = Result<Bytes>> + use<>)> {
        let (length, path) = (place.metadata().map_err(status)?.len(), place.pinned().map_err(status)?);
        let request =
            ReadFileRequest { path: bytes(path), length: length.cast_signed(), ..Default::default() };
        let read =
            move |service: &_, call: &_| place.explain(files::read(service, call, request)).map(|()| None);
        Ok((length, self.guest.call::<Chunk>(read)?.begun().await?.map_ok(|chunk| chunk.data)))
    }

    pub async fn list(self: &Arc<Self>, path: PathBuf) -> Result<Vec<Entry>> {
        self.at(path, Link::Follow, |root, place| list(root, place)).await
    }

    /// With no `mode`, an old file keeps its own.
    pub async fn write(
        self: &Arc<Self>,
        path: PathBuf,
        writing: Writing,
        mode: Option<u32>,
        contents: impl Stream<Item = Result<Bytes>>,
    ) -> Result<()> {
        // `None` marks the contents as whole.
        let (sender, mut pieces) = mpsc::channel(PIECES_IN_FLIGHT);
        let written = self.at(path, Link::Follow, move |_, place| {
            write(
                place,
                writing,
                mode,
                std::iter::from_fn(|| pieces.blocking_recv().ok_or_else(cancelled).transpose()),
            )
        });
        let send = async move {
            let mut contents = pin!(contents);
            loop {
                let piece = contents.try_next().await?;
                let is_last = piece.is_none();
                // If the writer has stopped reading, it will say why.
                if sender.send(piece).await.is_err() || is_last {
                    return Ok(());
                }
            }
        };
        tokio::try_join!(biased; send, written).map(drop)
    }

    pub async fn make_directory(self: &Arc<Self>, path: PathBuf, with_parents: bool) -> Result<()> {
        let make = move |_: &_, place: &mut Place| {
            if place.is_directory() {
                return Ok(());
            } else if with_parents {
                place.make_parents()?;
            }
            let slot = place.slot()?;
            match make_directory(&slot, Owner::GUEST) {
                // Another caller was quicker.
                Err(_) if slot.symlink_metadata().is_ok_and(|it| it.is_dir()) => Ok(()),
                made => made.about(slot),
            }
        };
        self.at(path, Link::Follow, make).await
    }

    pub async fn remove(self: &Arc<Self>, path: PathBuf, recursive: bool) -> Result<()> {
        let service = self.guest.service;
        let remove = move |_: &_, place: &mut Place| {
            place.metadata()?;
            let request = RemoveFileRequest { path: bytes(place.slot()?), recursive, ..Default::default() };
            files::remove(service, &Call::unheard(), request)
        };
        self.at(path, Link::Keep, remove).await
    }

    /// A directory is never replaced, and never replaces anything.
    pub async fn transfer(
        self: &Arc<Self>,
        how: Transfer,
        [source, destination]: [PathBuf; 2],
        overwrite: bool,
    ) -> Result<()> {
        let transfer = move |root: &Root, source: &mut Place| {
            let (is_directory, from) = (source.metadata()?.is_dir(), source.slot()?);
            let mut destination = root.find(&destination, Link::Keep)?;
            let may_replace = overwrite && !is_directory && !destination.is_directory();
            if destination.exists() && !may_replace {
                return Err(Errno::EXIST).about(destination.real());
            } else if destination.real().starts_with(source.real()) {
                return Err(Code::InvalidArgument.because("the destination is the source, or lies inside it"));
            }
            destination.make_parents()?;
            let occupant = if may_replace { Occupant::Replace } else { Occupant::Keep };
            let transfer = if how == Transfer::Move { files::relocate } else { files::copy };
            destination.explain(transfer(&from, &destination.slot()?, Some(Owner::GUEST), occupant))
        };
        self.at(source, if how == Transfer::Move { Link::Keep } else { Link::Follow }, transfer).await
    }
}

pub fn bytes(path: PathBuf) -> Vec<u8> {
    path.into_os_string().into_vec()
}

fn list(root: &Root, place: &Place) -> failure::Result<Vec<Entry>> {
    if !place.is_directory() {
        return Err(Code::NotFound.because(format!("there is no directory {:?}", place.real())));
    }
    let (mut entries, directory) = (Vec::new(), place.relative());
    files::visit(&place.pinned()?, 1, |mut info| {
        if entries.len() == MOST_ENTRIES {
            return Err(Code::ResourceExhausted.because(format!("a list holds {MOST_ENTRIES} entries")));
        }
        let name = Path::new(OsStr::from_bytes(&info.path)).file_name().unwrap_or_default().to_owned();
        // A link that leads out tells nothing of what is there.
        if !info.link_target.is_empty() && root.find(&directory.join(&name), Link::Follow).is_err() {
            info = Default::default();
        }
        entries.push(Entry {
            name: text(name.as_bytes()),
            size: info.size,
            kind: if info.kind() == FileKind::Directory { "directory" } else { "file" },
            modified: info.modify_time.unwrap_or_default(),
            mode: info.mode,
        });
        Ok(())
    })?;
    entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

fn write(
    place: &mut Place,
    writing: Writing,
    mode: Option<u32>,
    pieces: impl Iterator<Item = io::Result<Bytes>>,
) -> failure::Result {
    let old = place.metadata().ok();
    match &old {
        Some(_) if writing == Writing::Whole(Occupant::Keep) => Err(Errno::EXIST).about(place.real()),
        Some(old) if !old.is_file() => {
            Err(Code::FailedPrecondition.because(format!("{:?} is not a regular file", place.real())))
        }
        _ => place.make_parents(),
    }?;
    let (slot, old_mode) = (place.slot()?, old.map(|it| it.mode() & 0o777));
    let new_mode = mode.or(old_mode).unwrap_or(DEFAULT_MODE);
    let fill = |mut file: &File| pieces.into_iter().try_for_each(|piece| file.write_all(&piece?));
    let written = match writing {
        Writing::Whole(occupant) => Replacement::staged(&slot, Owner::GUEST, new_mode)
            .and_then(|new| fill(new.file()).and_then(|()| new.commit_over(occupant))),
        Writing::Append => open_to_append(&slot, new_mode).and_then(|file| {
            // It may be another user's, whose mode is not ours to set.
            if old_mode != Some(new_mode) {
                file.set_permissions(Permissions::from_mode(new_mode))?;
            }
            fill(&file)
        }),
    };
    written.about(slot)
}

fn open_to_append(slot: &Path, mode: u32) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file = File::from(rustix::fs::open(slot, flags | OFlags::CLOEXEC, Mode::from_raw_mode(mode))?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(ErrorKind::InvalidInput.into()) }
}
