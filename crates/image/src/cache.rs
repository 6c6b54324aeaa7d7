//! The store's directory. Nothing in it is ever half-written, outside `partial` and `tmp`.
//!
//! ```text
//! version           the layout's version
//! blobs/DIGEST      manifests, configurations and layers, as they came
//! layers/KEY/fs     a lower directory; the key is its diff id, or a hash of the chain that it is made for
//! layers/KEY/notes  record: what unpacking assumed of lower layers
//! diff-ids/DIGEST   record: the diff id that a blob was seen to have; the blob and its layer are here
//! images/DIGEST     record: the layers and configuration of a manifest or an index; modified at each use
//! tags/HASH         record: the digest that an imported name and tag stand for
//! partial/          downloads to resume
//! tmp/              pulls and imports in progress, each laid out like this directory
//! ```
//!
//! A record is a line with its checksum, then JSON.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Image, RunConfig,
    digest::Digest,
    error::{Blame, Error, Result},
    layer,
    reference::Reference,
};

const VERSION: &str = "hibernal-images 1\n";
const PARTIAL_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

/// In order: an item refers only to items on earlier shelves.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Shelf {
    Blobs,
    Layers,
    DiffIds,
    Images,
    Tags,
}

impl Shelf {
    pub const ALL: [Self; 5] = [Self::Blobs, Self::Layers, Self::DiffIds, Self::Images, Self::Tags];

    pub fn within(self, root: &Path) -> PathBuf {
        root.join(["blobs", "layers", "diff-ids", "images", "tags"][self as usize])
    }

    pub fn item(self, root: &Path, key: Digest) -> PathBuf {
        self.within(root).join(key.hex())
    }
}

pub type Item = (Shelf, Digest);

#[derive(Clone, Serialize, Deserialize)]
pub struct ImageRecord {
    pub digest: Digest,
    /// Keys, top first.
    pub layers: Vec<Digest>,
    pub config: RunConfig,
    /// It can be had again, from a registry or a cluster's storage.
    #[serde(default)]
    pub pulled: bool,
}

#[derive(Clone)]
pub struct Cache {
    pub root: PathBuf,
    /// For each staging directory, the items that its work relies on. See `trim`.
    pub claims: Arc<Mutex<HashMap<PathBuf, HashSet<Item>>>>,
}

impl Cache {
    pub fn open(root: &Path) -> Result<Self> {
        fs::create_dir_all(root).on_disk("create", root)?;
        let cache = Self::at(&root.canonicalize().on_disk("open", root)?);
        // Layers hold setuid programs that nobody on the host may reach.
        fs::set_permissions(root, Permissions::from_mode(0o700)).on_disk("protect", root)?;
        cache.check_version()?;
        let shelves = Shelf::ALL.map(|shelf| shelf.within(&cache.root));
        for directory in shelves.into_iter().chain([cache.partial(), cache.tmp()]) {
            fs::create_dir_all(&directory).on_disk("create", &directory)?;
        }
        cache.sweep().on_disk("clean up", root)?;
        Ok(cache)
    }

    /// Only to read from, since another process may have it open.
    pub fn at(root: &Path) -> Self {
        Self { root: root.into(), claims: Arc::default() }
    }

    fn check_version(&self) -> Result<()> {
        let path = self.root.join("version");
        match fs::read(&path) {
            Ok(found) if found == VERSION.as_bytes() => Ok(()),
            Ok(_) => Err(Error::Invalid(format!(
                "the images in {} were stored by another version of Hibernal: upgrade, or use another directory",
                self.root.display()
            ))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let draft = path.with_extension("new");
                fs::write(&draft, VERSION)
                    .and_then(|()| File::open(&draft)?.sync_all())
                    .and_then(|()| fs::rename(&draft, &path))
                    .on_disk("write", &path)
            }
            Err(error) => Err(error).on_disk("read", &path),
        }
    }

    fn sweep(&self) -> io::Result<()> {
        for entry in fs::read_dir(self.tmp())? {
            fs::remove_dir_all(entry?.path())?;
        }
        for entry in fs::read_dir(self.partial())? {
            let entry = entry?;
            if entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > PARTIAL_LIFETIME) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    pub fn partial(&self) -> PathBuf {
        self.root.join("partial")
    }

    pub fn tmp(&self) -> PathBuf {
        self.root.join("tmp")
    }

    pub fn find(&self, reference: &Reference) -> Result<Option<ImageRecord>> {
        let digest = match reference.digest {
            Some(digest) => Some(digest),
            None => read_record(&Shelf::Tags.item(&self.root, tag_key(reference)))?,
        };
        digest.map_or(Ok(None), |digest| self.find_digest(digest))
    }

    /// Finding an image counts as using it.
    pub fn find_digest(&self, digest: Digest) -> Result<Option<ImageRecord>> {
        let path = Shelf::Images.item(&self.root, digest);
        let _no_trim = self.claims.lock();
        let can_be_used = |record: &ImageRecord| !record.pulled || self.lost_layer(record).is_none();
        let Some(record) = read_record(&path)?.filter(can_be_used) else { return Ok(None) };
        File::open(&path).and_then(|file| file.set_modified(SystemTime::now())).on_disk("touch", &path)?;
        Ok(Some(record))
    }

    pub fn lost_layer(&self, record: &ImageRecord) -> Option<PathBuf> {
        record.layers.iter().map(|&key| Shelf::Layers.item(&self.root, key)).find(|layer| !layer.exists())
    }

    pub fn keys(&self, shelf: Shelf) -> Result<Vec<Digest>> {
        let directory = shelf.within(&self.root);
        let entries: io::Result<Vec<_>> = fs::read_dir(&directory).and_then(Iterator::collect);
        let entries = entries.on_disk("list", &directory)?;
        Ok(entries.iter().filter_map(|entry| Digest::from_hex(entry.file_name().to_str()?)).collect())
    }

    pub fn sync(&self, shelf: Shelf) -> Result<()> {
        let directory = shelf.within(&self.root);
        File::open(&directory).and_then(|file| file.sync_all()).on_disk("sync", &directory)
    }

    pub fn image(&self, name: &str, record: ImageRecord) -> Arc<Image> {
        let directory = |key| Shelf::Layers.item(&self.root, key).join(layer::FILES);
        Arc::new(Image {
            reference: format!("{name}@{}", record.digest),
            layers: record.layers.into_iter().map(directory).collect(),
            config: record.config,
        })
    }
}

pub fn tag_key(reference: &Reference) -> Digest {
    Digest::of(reference.to_string())
}

pub fn write_record(path: &Path, value: &impl Serialize) -> Result<()> {
    let json = serde_json::to_string(value).on_disk("write", path)?;
    fs::write(path, format!("{}\n{json}", Digest::of(&json))).on_disk("write", path)
}

pub fn read_record<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.on_disk("read", path)?,
    };
    match text.split_once('\n') {
        Some((checksum, json)) if checksum == Digest::of(json).to_string() => {
            serde_json::from_str(json).on_disk("read", path)
        }
        _ => Err(io::Error::other("its checksum is wrong: delete it, then pull or import the image again"))
            .on_disk("read", path),
    }
}
