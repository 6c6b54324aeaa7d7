//! Copying in.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use hibernal_api::hibernal::{FileKind, WriteArchiveRequest};
use tokio_stream::StreamExt;

use super::place::{Kind, Place, asks_for_directory};
use super::remote::{Remote, bytes, kind};
use crate::client::chunks::{self, CHUNK_BYTES, Chunks};
use crate::client::output::note;

impl Remote {
    pub async fn upload(
        &self,
        source: &Path,
        destination: &Path,
        follow: bool,
        keep_owners: bool,
    ) -> Result<()> {
        let followed = follow || asks_for_directory(source);
        let root = if followed { fs::canonicalize(source)? } else { source.into() };
        let metadata = fs::symlink_metadata(&root)?;
        let is_plain = metadata.is_file() || metadata.is_dir() || metadata.is_symlink();
        ensure!(is_plain, "the source is a socket, FIFO or device");

        let found = self.find(destination).await?;
        let mut place =
            Place::choose(source, Kind::of(metadata.is_dir()), destination, found.as_ref().map(kind))?;
        match found {
            Some(info) if info.kind() == FileKind::File => {
                place = Place::at(&self.resolve(destination, info).await?)?;
            }
            Some(_) => {}
            None => self.require_directory(&place.directory).await?,
        }
        let name = place.name.unwrap_or_default();
        let pack = move |chunks: &mut Chunks| Ok(hibernal_archive::pack(&root, name.as_ref(), chunks)?);
        self.send(&place.directory, keep_owners, pack).await
    }

    pub async fn upload_stdin(&self, directory: &Path, keep_owners: bool) -> Result<()> {
        self.require_directory(directory).await?;
        self.send(directory, keep_owners, |chunks| {
            chunks.append(io::stdin().lock()).context("cannot read standard input")
        })
        .await
    }

    /// The server would make it, and so hide a mistyped path.
    async fn require_directory(&self, path: &Path) -> Result<()> {
        let found = self.find(path).await?.as_ref().map(kind);
        ensure!(found == Some(Kind::Directory), "the actor has no directory {}", path.display());
        Ok(())
    }

    async fn send(
        &self,
        directory: &Path,
        keep_owners: bool,
        write: impl FnOnce(&mut Chunks) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (actor, container) = self.container.fields();
        let (path, user) = (bytes(directory), self.user.clone());
        let first = WriteArchiveRequest { actor, container, path, user, keep_owners, ..Default::default() };
        let (chunks, writing) = chunks::produce(write);
        let rest = chunks.map(|chunk| WriteArchiveRequest { data: chunk.into(), ..Default::default() });
        let sent = self.api.workspace().write_archive(tokio_stream::once(first).chain(rest)).await;
        // A failure to read comes first: the server would at most say that the archive is cut short.
        if sent.is_ok() || writing.is_finished() {
            writing.await??;
        }
        Ok(sent.map(drop)?)
    }
}

impl hibernal_archive::Sink for &mut Chunks {
    const PIECE_BYTES: usize = CHUNK_BYTES;

    fn send(&mut self, piece: Vec<u8>) -> io::Result<()> {
        self.send_whole(piece)
    }

    fn leave_out(&mut self, path: &Path) {
        note(format_args!("warning: left out {path:?}, which is a socket or a device"));
    }
}
