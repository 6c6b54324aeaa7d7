//! The master keys. Each snapshot's own key is kept in the database, wrapped for its atespace, and so
//! is each secret and signing key.
//!
//! Whoever wraps or unwraps holds the ring until the database agrees, so a rotation misses no snapshot
//! and drops no key that is in use.

mod shared;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use aws_lc_rs::key_wrap::{AES_256, AesKek, KeyWrap, KeyWrapPadded};
use hibernal_api::ate;
use hibernal_api::node::{Secret, SnapshotRef};
use hibernal_store::{KeyPoolRecord, Sealed, Sealing, SecretRecord, SnapshotRecord, Store};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Notify, RwLock};
use tonic::Status;

use self::shared::Installation;
use crate::Control;
use crate::errors::{OnRecord, Result, title};

const VERSION: u32 = 1;

/// The file's contents.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ring {
    version: u32,
    /// For the hashes by which blocks are found. They are only ever stored encrypted.
    hash_key: Key,
    /// Oldest first.
    masters: Vec<Key>,
    /// The id of the one that wraps, in a cluster. Otherwise the last does.
    #[serde(skip)]
    wrapping: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Key {
    /// Derived from the secret, so also its checksum.
    id: String,
    #[serde(with = "hex")]
    secret: [u8; 32],
}

pub struct Keys {
    pub file: PathBuf,
    pub ring: RwLock<Ring>,
    /// Whether it is a cluster's.
    pub is_shared: bool,
    /// Another replica lacks the key that this one has proposed.
    pub objection: Notify,
    following: Mutex<()>,
}

impl Key {
    fn of(secret: [u8; 32]) -> Self {
        Self { id: hex::encode(&blake3::derive_key("hibernal key id", &secret)[..8]), secret }
    }

    /// A purpose is an atespace's name, for its snapshots, or else holds a character that no name does.
    fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::keyed_hash(&self.secret, purpose.as_bytes()).into()
    }

    fn wrapping(&self, purpose: &str) -> AesKek {
        AesKek::new(&AES_256, &self.derive(purpose)).expect("the key has 256 bits")
    }

    /// So that what is sealed opens in no other record.
    fn wrapping_in<R: Sealing>(&self, record: &R) -> AesKek {
        self.wrapping(&format!("{}/{}/{}", R::TABLE, record.metadata().atespace, record.metadata().name))
    }
}

impl Ring {
    pub fn hash_key(&self) -> Secret {
        Secret(self.hash_key.secret)
    }

    pub fn wrap(&self, uuid: &str, atespace: &str, key: &Secret) -> SnapshotRecord {
        let (master, mut wrapped_key) = (self.current(), vec![0; key.0.len() + 8]);
        master.wrapping(atespace).wrap(&key.0, &mut wrapped_key).expect("the sizes are right");
        SnapshotRecord {
            uuid: uuid.into(),
            atespace: atespace.into(),
            key_id: master.id.clone(),
            wrapped_key,
        }
    }

    pub fn unwrap(&self, record: &SnapshotRecord) -> Result<Secret> {
        let mut key = Secret([0; 32]);
        let master = self.master(&record.key_id);
        match master.map(|it| it.wrapping(&record.atespace).unwrap(&record.wrapped_key, &mut key.0).is_ok()) {
            Some(true) => Ok(key),
            _ => Err(Status::failed_precondition(format!("no master key opens snapshot {}", record.uuid))),
        }
    }

    pub fn link_key(&self) -> [u8; 32] {
        self.current().derive("browser links")
    }

    /// `plain` is not empty.
    pub fn seal<R: Sealing>(&self, record: &mut R, plain: &[u8]) {
        let (master, mut bytes) = (self.current(), vec![0; plain.len() + 15]);
        let length =
            master.wrapping_in(record).wrap_with_padding(plain, &mut bytes).expect("there is room").len();
        bytes.truncate(length);
        *record.sealed_mut() = Sealed { key_id: master.id.clone(), bytes };
    }

    pub fn open<R: Sealing>(&self, record: &R) -> Result<Vec<u8>> {
        let Sealed { key_id, bytes } = record.sealed();
        let mut plain = vec![0; bytes.len()];
        let master = self.master(key_id);
        let opened = master.and_then(|it| {
            Some(it.wrapping_in(record).unwrap_with_padding(bytes, &mut plain).ok()?.to_vec())
        });
        opened.ok_or_else(|| {
            Status::internal(format!("no master key opens {}", title::<R>(&record.reference())))
        })
    }

    fn current(&self) -> &Key {
        let current = self.wrapping.as_ref().map_or(self.masters.last(), |id| self.master(id));
        current.expect("a ring that lacks it is not loaded")
    }

    fn master(&self, id: &str) -> Option<&Key> {
        self.masters.iter().find(|master| master.id == id)
    }

    fn check_has(&self, file: &Path, ids: &[String]) -> Result<()> {
        match ids.iter().find(|id| self.master(id).is_none()) {
            Some(id) => {
                Err(unusable(file, &format!("lacks the key {id}, which stored data is wrapped with")))
            }
            None => Ok(()),
        }
    }

    fn read(file: &Path) -> Result<Option<Self>> {
        match fs::read_to_string(file) {
            Ok(text) => Self::parse(&text)
                .map(Some)
                .ok_or_else(|| unusable(file, "is damaged, or is from a newer Hibernal")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(unusable(file, &format!("cannot be read ({error})"))),
        }
    }

    fn read_existing(file: &Path) -> Result<Self> {
        Self::read(file)?.ok_or_else(|| missing(file))
    }

    fn random() -> Self {
        let [hash_key, master] = [(); 2].map(|()| Key::of(Secret::random().0));
        Self { version: VERSION, hash_key, masters: vec![master], wrapping: None }
    }

    fn text(&self) -> String {
        serde_json::to_string_pretty(self).expect("it holds only strings and numbers") + "\n"
    }

    fn parse(text: &str) -> Option<Self> {
        let ring: Self = serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()?;
        let is_whole =
            ring.masters.iter().chain([&ring.hash_key]).all(|key| Key::of(key.secret).id == key.id);
        (is_whole && ring.version == VERSION && !ring.masters.is_empty()).then_some(ring)
    }

    fn save(&self, path: &Path) -> Result<()> {
        let write = || {
            let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            let dir = path.parent().unwrap_or(&path);
            let mut file = tempfile::NamedTempFile::new_in(dir)?;
            file.write_all(self.text().as_bytes())?;
            // Those who could read the old one must be able to read this.
            if let Ok(old) = fs::metadata(&path) {
                let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
                file.as_file().set_permissions(old.permissions())?;
            }
            file.as_file().sync_all()?;
            file.persist(&path)?;
            File::open(dir)?.sync_all()
        };
        write().map_err(|error| {
            Status::internal(format!("cannot write the key file {}: {error}", path.display()))
        })
    }
}

/// What can be done to the file without a server.
pub struct KeyFile;

impl KeyFile {
    pub fn new_contents() -> String {
        Ring::random().text()
    }

    /// The keys that a stopped server's snapshots are wrapped with.
    pub async fn open(file: &Path, store: &Store) -> Result<Ring> {
        Ok(Keys::load(file.into(), store).await?.ring.into_inner())
    }
}

impl Keys {
    pub async fn load(file: PathBuf, store: &Store) -> Result<Self> {
        let needed = store.key_ids().await.or_internal()?;
        let wrapping = Installation::find(store).await?.map(|(_, installation)| installation.wrapping_key_id);
        let mut ring = match Ring::read(&file)? {
            None if needed.is_empty() && wrapping.is_none() => {
                let ring = Ring::random();
                ring.save(&file)?;
                tracing::info!(
                    "made {}: back it up, since no snapshot or secret opens without it",
                    file.display()
                );
                ring
            }
            read => read.ok_or_else(|| missing(&file))?,
        };
        ring.check_has(&file, &needed)?;
        ring.check_has(&file, wrapping.as_slice())?;
        let is_shared = wrapping.is_some();
        ring.wrapping = wrapping;
        Ok(Self {
            file,
            ring: RwLock::new(ring),
            is_shared,
            objection: Notify::new(),
            following: Mutex::default(),
        })
    }

    /// Whether a server could start again with the file as it is now.
    pub async fn check_file(&self, store: &Store) -> Result<()> {
        let _unchanged = self.ring.read().await;
        Ring::read_existing(&self.file)?.check_has(&self.file, &store.key_ids().await.or_internal()?)
    }

    async fn change(&self, change: impl FnOnce(&mut Vec<Key>)) -> Result<Ring> {
        let mut ring = self.ring.write().await;
        let mut changed = ring.clone();
        change(&mut changed.masters);
        changed.save(&self.file)?;
        ring.clone_from(&changed);
        Ok(changed)
    }
}

impl Control {
    pub(crate) async fn unlock(&self, snapshot: &ate::Snapshot) -> Result<SnapshotRef> {
        let ring = self.keys.ring.read().await;
        let record = self.store.snapshot(&snapshot.uuid).await.or_internal()?;
        let record =
            record.ok_or_else(|| Status::aborted(format!("snapshot {} was just dropped", snapshot.uuid)))?;
        Ok(SnapshotRef { uri: snapshot.uri().into(), key: ring.unwrap(&record)? })
    }

    pub(crate) async fn unlock_any(&self, snapshot: Option<&ate::Snapshot>) -> Result<Option<SnapshotRef>> {
        let Some(snapshot) = snapshot else { return Ok(None) };
        self.unlock(snapshot).await.map(Some)
    }

    /// Returns how many snapshots' keys it rewrapped. If it is cut short, both master keys stay.
    pub(crate) async fn rotate_key(&self) -> Result<usize> {
        let _rotating = self.locks.turn("master key".into()).await?;
        let ring = match self.keys.is_shared {
            true => self.adopt_newest_key().await?,
            false => self.keys.change(|masters| masters.push(Key::of(Secret::random().0))).await?,
        };
        let mut rewrapped = 0;
        loop {
            let mut records = self.store.snapshots_not_under(&ring.current().id).await.or_internal()?;
            if records.is_empty() {
                break;
            }
            for record in &mut records {
                *record = ring.wrap(&record.uuid, &record.atespace, &ring.unwrap(record)?);
            }
            self.store.rewrap(&records).await.or_internal()?;
            rewrapped += records.len();
        }
        self.reseal::<SecretRecord>(&ring).await?;
        self.reseal::<KeyPoolRecord>(&ring).await?;
        if !self.keys.is_shared {
            self.keys.change(|masters| *masters = vec![ring.current().clone()]).await?;
        }
        self.access.epoch.end();
        Ok(rewrapped)
    }

    async fn reseal<R: Sealing>(&self, ring: &Ring) -> Result<()> {
        loop {
            let records = self.store.sealed_not_under::<R>(&ring.current().id).await.or_internal()?;
            if records.is_empty() {
                return Ok(());
            }
            for record in records {
                let plain = ring.open(&record)?;
                match self.store.update(&record, None, |record| ring.seal(record, &plain)).await {
                    // If it is still there, the next round has it.
                    Err(hibernal_store::Error::Stale) => {}
                    updated => drop(updated.or_internal()?),
                }
            }
        }
    }
}

fn unusable(file: &Path, why: &str) -> Status {
    let fix = "restore it from your backup, or name it with --key-file";
    Status::failed_precondition(format!("the key file {} {why}; {fix}", file.display()))
}

fn missing(file: &Path) -> Status {
    unusable(file, "is missing, and no snapshot or secret opens without it")
}
