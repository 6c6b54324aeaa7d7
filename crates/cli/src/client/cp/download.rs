//! Copying out. Nothing that the actor says decides a name outside the destination.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hibernal_api::hibernal::{Chunk, FileKind, ReadArchiveRequest};
use prost::bytes::{Buf, Bytes};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tonic::Streaming;

use super::place::{Kind, Place, asks_for_directory, own_name};
use super::remote::{Remote, bytes, kind};
use super::unpack::unpack;
use crate::client::output::emit;

/// Each is under 256 KiB.
const CHUNKS_AHEAD: usize = 16;

struct Source {
    /// What to ask for.
    path: PathBuf,
    /// What its entries will be named from; none for a directory's contents.
    name: Option<OsString>,
    kind: Kind,
    mode: u32,
}

impl Remote {
    pub async fn download(&self, source: &Path, destination: &Path, follow: bool) -> Result<()> {
        let (found, archive) = self.open(source, follow).await?;
        let place = Place::choose(source, found.kind, destination, local_kind(destination)?)?;
        ensure!(place.directory.is_dir(), "there is no directory {}", place.directory.display());
        if let (None, Some(name)) = (&found.name, &place.name) {
            match DirBuilder::new().mode(found.mode & 0o777 | 0o700).create(place.directory.join(name)) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
                _ => {}
            }
        }

        let (sender, receiver) = mpsc::channel(CHUNKS_AHEAD);
        // Caught, so that the file that is half written is removed.
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let incoming = Incoming { receiver, rest: Bytes::new() };
        let unpacking = spawn_blocking(move || unpack(incoming, found.name.as_deref(), &place));
        let received = tokio::select! {
            received = receive(archive, sender) => received,
            _ = interrupt.recv() => Err(anyhow!("interrupted")),
            _ = terminate.recv() => Err(anyhow!("terminated")),
        };
        received.and(unpacking.await?)
    }

    pub async fn download_to_stdout(&self, source: &Path, follow: bool) -> Result<()> {
        let (_, mut archive) = self.open(source, follow).await?;
        while let Some(chunk) = archive.message().await? {
            spawn_blocking(move || emit(chunk.data)).await??;
        }
        Ok(())
    }

    async fn open(&self, given: &Path, follow: bool) -> Result<(Source, Streaming<Chunk>)> {
        if follow || asks_for_directory(given) {
            let found = self.source(given, follow).await?;
            let archive = self.read(&found.path).await?;
            return Ok((found, archive));
        }
        // No link is followed, so the path is known and one round trip does.
        let (found, archive) = tokio::join!(self.source(given, follow), self.read(given));
        Ok((found?, archive?))
    }

    async fn source(&self, given: &Path, follow: bool) -> Result<Source> {
        let info = self.stat(given).await?;
        let is_link = !info.link_target.is_empty() && !follow && !asks_for_directory(given);
        ensure!(is_link || info.kind() != FileKind::Other, "the source is a socket, FIFO or device");
        let (kind, mode) = (if is_link { Kind::Other } else { kind(&info) }, info.mode);
        let path = if is_link { given.into() } else { self.resolve(given, info).await? };
        let name = own_name(given).and(own_name(&path)).map(OsStr::to_owned);
        Ok(Source { path: if name.is_some() { path } else { path.join(".") }, name, kind, mode })
    }

    async fn read(&self, path: &Path) -> Result<Streaming<Chunk>> {
        let (actor, container) = self.container.fields();
        let request = ReadArchiveRequest { actor, container, path: bytes(path), user: self.user.clone() };
        Ok(self.api.workspace().read_archive(request).await?.into_inner())
    }
}

/// An earlier copy may have left a link at the destination, so one is followed only when asked.
fn local_kind(path: &Path) -> Result<Option<Kind>> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_symlink() && path.is_dir() => {
            bail!("the destination is a link; end it with / to copy into the directory that it leads to")
        }
        Ok(found) => Ok(Some(Kind::of(found.is_dir()))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).context("cannot look at the destination"),
    }
}

/// It also ends once the unpacking has, which then says why.
async fn receive(mut archive: Streaming<Chunk>, sender: mpsc::Sender<Bytes>) -> Result<()> {
    loop {
        let chunk = tokio::select! {
            chunk = archive.message() => chunk?,
            () = sender.closed() => None,
        };
        let Some(chunk) = chunk else { return Ok(()) };
        // A closed channel is noticed above.
        let _ = sender.send(chunk.data).await;
    }
}

struct Incoming {
    receiver: mpsc::Receiver<Bytes>,
    rest: Bytes,
}

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.rest.is_empty() {
            let Some(next) = self.receiver.blocking_recv() else { return Ok(0) };
            self.rest = next;
        }
        let length = buffer.len().min(self.rest.len());
        self.rest.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}
