//! `import image`: streams an archive to the server, making one on the way from a directory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::mem;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hibernal_api::hibernal::{Image, ImportImageRequest, ImportImageResponse};
use tokio::sync::watch;
use tokio_stream::StreamExt;

use super::chunks::{self, Chunks};
use super::progress::Progress;
use super::{Connection, Output};

/// `blobs/sha256/DIGEST` is the deepest path in a layout.
const LAYOUT_DEPTH: usize = 3;

#[derive(clap::Args)]
pub struct ImportArgs {
    /// A directory, or a tar file (plain, gzip or zstd); - for standard input
    path: PathBuf,
    /// The name to give the image
    #[arg(long)]
    name: Option<String>,
}

pub async fn command(api: &Connection, args: ImportArgs, output: Output) -> Result<()> {
    let reply = ImportImageResponse { images: import(api, &args.path, args.name.as_deref()).await? };
    output.print(&reply, || reply.images.iter().map(|image| format!("{}\n", image.reference)).collect())
}

pub async fn import(api: &Connection, path: &Path, name: Option<&str>) -> Result<Vec<Image>> {
    let subject = path.display().to_string();
    let importing = async {
        if path == "-" {
            send(api, &subject, name, 0, |chunks| chunks.append(io::stdin())).await
        } else if path.is_dir() {
            ensure!(is_layout(path), "it is not an OCI layout; give the directory that holds index.json");
            let files = list_files(path, Path::new(""))?;
            let (root, total) = (path.to_owned(), files.iter().map(|(size, _)| size).sum());
            send(api, &subject, name, total, move |chunks| write_tar(&root, files, chunks)).await
        } else {
            let file = File::open(path)?;
            send(api, &subject, name, file.metadata()?.len(), |chunks| chunks.append(file)).await
        }
    };
    importing.await.with_context(|| format!("cannot import {subject}"))
}

/// An OCI layout, or an unpacked `docker save` file.
pub fn is_layout(directory: &Path) -> bool {
    ["oci-layout", "index.json", "manifest.json"].iter().any(|name| directory.join(name).is_file())
}

/// Imports what `write` produces.
pub async fn send(
    api: &Connection,
    subject: &str,
    name: Option<&str>,
    total_bytes: u64,
    write: impl FnOnce(&mut Chunks) -> Result<()> + Send + 'static,
) -> Result<Vec<Image>> {
    let (chunks, writing) = chunks::produce(write);
    let (count_sent, mut sent) = watch::channel(0);
    let mut name = name.unwrap_or_default().to_owned();
    let requests = chunks.map(move |chunk| {
        count_sent.send_modify(|sent| *sent += chunk.len() as u64);
        ImportImageRequest { chunk: chunk.into(), name: mem::take(&mut name) }
    });

    let mut progress = Progress::new(subject);
    let following = async {
        while sent.changed().await.is_ok() {
            progress.show("sending", total_bytes.min(*sent.borrow()), total_bytes);
        }
        writing.await??;
        progress.show("unpacking", 0, 0);
        anyhow::Ok(())
    };
    let mut client = api.hibernal();
    tokio::select! {
        // A failure to read comes first: the server would only say that the archive is cut short.
        biased;
        Err(error) = following => Err(error),
        reply = client.import_image(requests) => Ok(reply?.into_inner().images),
    }
}

/// The sizes and relative paths of a layout's files. Links are followed.
fn list_files(root: &Path, directory: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(root.join(directory))? {
        let path = directory.join(entry?.file_name());
        let metadata =
            fs::metadata(root.join(&path)).with_context(|| format!("cannot read {}", path.display()))?;
        if metadata.is_file() {
            files.push((metadata.len(), path));
        } else if metadata.is_dir() && path.components().count() < LAYOUT_DEPTH {
            files.extend(list_files(root, &path)?);
        }
    }
    Ok(files)
}

fn write_tar(root: &Path, mut files: Vec<(u64, PathBuf)>, out: impl Write) -> Result<()> {
    // Smallest first, so that the index and manifests arrive ahead of the layers they describe.
    files.sort();
    let mut archive = tar::Builder::new(out);
    archive.sparse(false);
    for (_, path) in files {
        archive
            .append_path_with_name(root.join(&path), &path)
            .with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(archive.finish()?)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::chunks::CHUNK_BYTES;
    use super::*;

    #[tokio::test]
    async fn a_layout_becomes_a_tar_in_bounded_chunks() {
        let layout = tempfile::tempdir().unwrap();
        let layer: Vec<u8> = (0..2 * CHUNK_BYTES + 7).map(|n| (n % 251) as u8).collect();
        fs::create_dir_all(layout.path().join("blobs/sha256")).unwrap();
        fs::write(layout.path().join("blobs/sha256/aa"), &layer).unwrap();
        fs::write(layout.path().join("index.json"), "{}").unwrap();

        let root = layout.path().to_owned();
        let (chunks, writing) =
            chunks::produce(move |out| write_tar(&root, list_files(&root, Path::new(""))?, out));
        let received: Vec<_> = chunks.collect().await;
        writing.await.unwrap().unwrap();
        assert!(received.len() == 3 && received.iter().all(|chunk| chunk.len() <= CHUNK_BYTES));
        let mut archive = tar::Archive::new(io::Cursor::new(received.concat()));
        let files = archive.entries().unwrap().map(|entry| {
            let (mut entry, mut content) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut content).unwrap();
            (entry.path().unwrap().into_owned(), content)
        });
        assert!(files.eq([("index.json".into(), b"{}".to_vec()), ("blobs/sha256/aa".into(), layer)]));
    }
}
