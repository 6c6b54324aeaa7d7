//! What a cluster's nodes share beside snapshots: small notes, and bundles of files of any size.
//! `docs/snapshot-format.md` draws both.
//!
//! A bundle is written piece by piece and its list last, so one that is listed is whole. Its name must
//! follow from its contents: nodes that store it at once then write the same bytes.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;

use crate::{Error, Storage, blocking, if_present};

const MAGIC: &[u8; 8] = b"HIBERDEP";
const VERSION: u32 = 1;
const PIECE_BYTES: u64 = 8 << 20;
/// For one file. Each holds a piece in memory.
const TRANSFERS: usize = 4;

#[derive(Clone)]
pub struct Depot {
    url: Arc<str>,
    storage: Arc<Storage>,
}

#[derive(Message)]
struct List {
    #[prost(message, repeated, tag = "1")]
    files: Vec<Entry>,
}

#[derive(Message)]
struct Entry {
    /// Relative. A directory's ends in `/`.
    #[prost(string, tag = "1")]
    path: String,
    #[prost(uint64, tag = "2")]
    size: u64,
    /// The BLAKE3 of each.
    #[prost(bytes = "vec", repeated, tag = "3")]
    pieces: Vec<Vec<u8>>,
}

pub struct Bundle {
    storage: Arc<Storage>,
    uri: String,
    files: Vec<Entry>,
}

impl Depot {
    pub fn new(url: &str) -> Self {
        Self { url: url.trim_end_matches('/').into(), storage: Arc::default() }
    }

    pub fn uri(&self, name: &str) -> String {
        format!("{}/{name}", self.url)
    }

    /// The last writer wins.
    pub async fn put_note(&self, name: &str, note: &[u8]) -> Result<(), Error> {
        let object = [MAGIC, &VERSION.to_le_bytes()[..], blake3::hash(note).as_bytes(), note].concat();
        self.storage.put(&self.uri(name), object).await
    }

    pub async fn note(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        let uri = self.uri(name);
        let Some(object) = if_present(self.storage.get(&uri).await)? else { return Ok(None) };
        let damaged = |how| Error::Damaged { uri: uri.clone(), how };
        let header = object.strip_prefix(MAGIC).and_then(|rest| rest.split_first_chunk());
        match header.map(|(version, rest)| (u32::from_le_bytes(*version), rest.split_first_chunk())) {
            Some((VERSION, Some((hash, note)))) if blake3::hash(note).as_bytes() == hash => {
                Ok(Some(note.into()))
            }
            Some((VERSION, _)) => Err(damaged("its checksum does not match")),
            Some((version, _)) if version > VERSION => Err(Error::TooNew { uri, version }),
            _ => Err(damaged("its header is wrong")),
        }
    }

    pub async fn has(&self, name: &str) -> Result<bool, Error> {
        Ok(if_present(self.storage.size(&self.uri(name)).await)?.is_some())
    }

    /// The bundles in a folder whose bundles' names have no dot.
    pub async fn bundles_in(&self, folder: &str) -> Result<Vec<String>, Error> {
        let names = self.storage.list(&self.uri(folder)).await?;
        Ok(names.into_iter().filter(|name| !name.contains('.')).collect())
    }

    /// Stores these paths beneath `root`, unless the bundle is there with all its pieces.
    pub async fn put_bundle(&self, name: &str, root: &Path, paths: &[String]) -> Result<(), Error> {
        match self.bundle(name).await {
            Ok(Some(bundle)) if bundle.has_every_piece().await? => return Ok(()),
            Ok(_) | Err(Error::Damaged { .. }) => {}
            Err(error) => return Err(error),
        }
        let (mut list, mut first) = (List::default(), 0);
        for path in paths {
            let file = Arc::new(File::open(root.join(path))?);
            let size = if path.ends_with('/') { 0 } else { file.metadata()?.len() };
            let sends = (0..size.div_ceil(PIECE_BYTES)).map(|index| {
                let uri = piece_uri(&self.uri(name), first + index as usize);
                let offset = index * PIECE_BYTES;
                send(self.storage.clone(), uri, file.clone(), offset, PIECE_BYTES.min(size - offset))
            });
            let sends: Vec<_> = sends.collect();
            let pieces: Vec<_> = stream::iter(sends).buffered(TRANSFERS).try_collect().await?;
            first += pieces.len();
            list.files.push(Entry { path: path.clone(), size, pieces });
        }
        self.put_note(name, &list.encode_to_vec()).await
    }

    pub async fn bundle(&self, name: &str) -> Result<Option<Bundle>, Error> {
        let Some(note) = self.note(name).await? else { return Ok(None) };
        let is_plain = |path: &str| Path::new(path).components().all(|it| matches!(it, Component::Normal(_)));
        match List::decode(&note[..]) {
            Ok(List { files }) if !files.is_empty() && files.iter().all(|file| is_plain(&file.path)) => {
                Ok(Some(Bundle { storage: self.storage.clone(), uri: self.uri(name), files }))
            }
            _ => Err(Error::Damaged { uri: self.uri(name), how: "it does not parse" }),
        }
    }

    /// Removes a bundle, its list first. It may be repeated.
    pub async fn remove(&self, folder: &str, name: &str) -> Result<(), Error> {
        let is_piece = |it: &&String| {
            it.rsplit_once('.').is_some_and(|(of, number)| of == name && number.parse::<usize>().is_ok())
        };
        self.storage.delete_leaving_folders(&self.uri(&format!("{folder}/{name}"))).await?;
        for piece in self.storage.list(&self.uri(folder)).await?.iter().filter(is_piece) {
            self.storage.delete_leaving_folders(&self.uri(&format!("{folder}/{piece}"))).await?;
        }
        Ok(())
    }
}

impl Bundle {
    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// Each is relative, and leads nowhere but down.
    pub fn paths(&self) -> Vec<String> {
        self.files.iter().map(|file| file.path.clone()).collect()
    }

    pub fn size(&self) -> u64 {
        self.files.iter().fold(0, |sum, file| sum.saturating_add(file.size))
    }

    /// Writes the file at this place in `paths` to `sink`, which may block. `report` hears how many bytes
    /// have been written.
    pub async fn copy<W: Write + Send + 'static>(
        &self,
        place: usize,
        mut sink: W,
        report: &(dyn Fn(u64) + Sync),
    ) -> Result<W, Error> {
        let file = &self.files[place];
        let first: usize = self.files[..place].iter().map(|file| file.pieces.len()).sum();
        let fetches = (file.pieces.iter().zip(first..))
            .map(|(hash, index)| fetch(self.storage.clone(), piece_uri(&self.uri, index), hash.clone()));
        let fetches: Vec<_> = fetches.collect();
        // As tasks, so that they go on while a piece is being written.
        let mut pieces = stream::iter(fetches).map(tokio::spawn).buffered(TRANSFERS);
        let mut written = 0;
        while let Some(piece) = pieces.next().await {
            let piece = piece.map_err(io::Error::other)??;
            written += piece.len() as u64;
            if written > file.size {
                return Err(Error::Damaged { uri: self.uri.clone(), how: "its size is wrong" });
            }
            sink = blocking(move || Ok(sink.write_all(&piece).map(|()| sink)?)).await?;
            report(written);
        }
        Ok(sink)
    }

    async fn has_every_piece(&self) -> Result<bool, Error> {
        let mut stored = 0;
        for index in 0..self.files.iter().map(|file| file.pieces.len()).sum() {
            stored += if_present(self.storage.size(&piece_uri(&self.uri, index)).await)?.unwrap_or(0);
        }
        Ok(stored == self.size())
    }
}

fn piece_uri(bundle: &str, index: usize) -> String {
    format!("{bundle}.{index}")
}

/// Returns the piece's hash.
async fn send(
    storage: Arc<Storage>,
    uri: String,
    file: Arc<File>,
    offset: u64,
    length: u64,
) -> Result<Vec<u8>, Error> {
    let (hash, piece) = blocking(move || {
        let mut piece = vec![0; length as usize];
        file.read_exact_at(&mut piece, offset)?;
        Ok((blake3::hash(&piece), piece))
    })
    .await?;
    storage.put(&uri, piece).await.map(|()| hash.as_bytes().into())
}

async fn fetch(storage: Arc<Storage>, uri: String, hash: Vec<u8>) -> Result<Vec<u8>, Error> {
    let piece = storage.get(&uri).await?;
    blocking(move || match blake3::hash(&piece) == hash[..] {
        true => Ok(piece),
        false => Err(Error::Damaged { uri, how: "its checksum does not match" }),
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[tokio::test]
    async fn a_bundle_comes_back_whole_or_not_at_all_and_storing_it_again_mends_it() {
        let [source, bucket] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let depot = Depot::new(&format!("file://{}/", bucket.path().display()));
        let mut large = vec![0; PIECE_BYTES as usize + 5];
        blake3::Hasher::new().finalize_xof().fill(&mut large);
        let files = [("small", &b"abc"[..]), ("empty", b""), ("large", &large)];
        files.iter().for_each(|(path, bytes)| fs::write(source.path().join(path), bytes).unwrap());
        let paths = files.map(|(path, _)| path.to_owned());
        let put = async || depot.put_bundle("all/it", source.path(), &paths).await.unwrap();
        let read =
            async |place| depot.bundle("all/it").await?.unwrap().copy(place, Vec::new(), &|_| ()).await;

        put().await;
        for (place, (_, bytes)) in files.iter().enumerate() {
            assert!(read(place).await.unwrap() == *bytes);
        }
        let last = bucket.path().join("all/it.2");
        fs::write(&last, "wrong").unwrap();
        assert!(matches!(read(2).await, Err(Error::Damaged { .. })));
        fs::remove_file(&last).unwrap();
        assert!(matches!(read(2).await, Err(Error::Missing { .. })));
        put().await;
        assert!(read(2).await.unwrap() == large);

        assert_eq!(depot.bundles_in("all").await.unwrap(), ["it"]);
        depot.remove("all", "it").await.unwrap();
        assert_eq!(fs::read_dir(bucket.path().join("all")).unwrap().count(), 0);
    }

    #[tokio::test]
    async fn a_list_that_is_damaged_newer_or_leads_outside_is_refused() {
        let bucket = tempfile::tempdir().unwrap();
        let depot = Depot::new(&format!("file://{}", bucket.path().display()));
        for path in ["../up", "/root", "a/../../up"] {
            let list = List { files: vec![Entry { path: path.into(), ..Default::default() }] };
            depot.put_note("it", &list.encode_to_vec()).await.unwrap();
            assert!(matches!(depot.bundle("it").await, Err(Error::Damaged { .. })), "{path}");
        }
        let whole = fs::read(bucket.path().join("it")).unwrap();
        for place in 0..whole.len() {
            let mut changed = whole.clone();
            changed[place] ^= 2;
            fs::write(bucket.path().join("it"), changed).unwrap();
            match depot.note("it").await {
                Err(Error::TooNew { .. }) => assert!((8..12).contains(&place)),
                other => assert!(matches!(other, Err(Error::Damaged { .. })), "{place}"),
            }
        }
    }
}
