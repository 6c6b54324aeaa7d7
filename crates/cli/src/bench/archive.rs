//! How the baseline stores a checkpoint: each file whole, as zstd, streamed to and from the bucket.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt, buffered};
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::bucket::Bucket;
use super::machine;

/// Each upload replaces the last.
pub const PREFIX: &str = "baseline";
const LEVEL: i32 = 3;
/// Frames are compressed on all cores, and parts go out while later ones are compressed.
const FRAME_BYTES: u64 = 8 << 20;
const PART_BYTES: usize = 8 << 20;
const WRITE_BYTES: usize = 1 << 20;

/// With each file as one frame, which is the smallest.
pub fn compressed_bytes(checkpoint: &Path) -> Result<u64> {
    let size = |file: PathBuf| {
        io::copy(&mut zstd::stream::read::Encoder::new(File::open(file)?, LEVEL)?, &mut io::sink())
    };
    Ok(files(checkpoint)?.into_iter().map(size).sum::<io::Result<_>>()?)
}

pub async fn upload(bucket: &Bucket, checkpoint: &Path) -> Result<()> {
    let uploads = files(checkpoint)?.into_iter().map(|file| upload_file(bucket, file));
    try_join_all(uploads).await.map(drop).context("the baseline's upload failed")
}

pub async fn download(bucket: &Bucket, checkpoint: &Path) -> Result<()> {
    fs::create_dir(checkpoint)?;
    let objects = bucket.store.list(Some(&PREFIX.into())).err_into();
    let downloads = objects.try_for_each_concurrent(None, async |object| {
        let file =
            File::create(checkpoint.join(object.location.filename().context("an object has no name")?))?;
        let body =
            SyncIoBridge::new(StreamReader::new(bucket.store.get(&object.location).await?.into_stream()));
        anyhow::Ok(spawn_blocking(move || decompress(body, file)).await??)
    });
    downloads.await.context("the baseline's download failed")
}

async fn upload_file(bucket: &Bucket, path: PathBuf) -> Result<()> {
    let key = Key::from(format!("{PREFIX}/{}", path.file_name().context("a file has no name")?.display()));
    let mut object = buffered::BufWriter::with_capacity(bucket.store.clone(), key, PART_BYTES);
    let file = Arc::new(File::open(path)?);
    let length = file.metadata()?.len();
    let compress = |start: u64| {
        let file = file.clone();
        spawn_blocking(move || {
            let mut plain = vec![0; FRAME_BYTES.min(length - start) as usize];
            file.read_exact_at(&mut plain, start)?;
            zstd::bulk::compress(&plain, LEVEL)
        })
    };
    let starts = (0..length.max(1)).step_by(FRAME_BYTES as usize);
    let mut frames = stream::iter(starts).map(compress).buffered(machine::cores() + 1);
    while let Some(frame) = frames.try_next().await? {
        object.put(frame?.into()).await?;
    }
    Ok(object.shutdown().await?)
}

fn decompress(body: impl Read, file: File) -> io::Result<()> {
    let mut file = BufWriter::with_capacity(WRITE_BYTES, file);
    zstd::stream::copy_decode(body, &mut file)?;
    file.flush()
}

fn files(checkpoint: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(checkpoint)?.map(|entry| Ok(entry?.path())).collect()
}
