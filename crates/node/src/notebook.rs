//! What a later server needs in order to adopt an instance.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, SystemTime};

use hibernal_api::ate;
use hibernal_sandbox::Sandbox;
use hibernal_snapshot::Provenance;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::errors::failed;
use crate::trust::BundleFile;

const MOST_HOLDS: usize = 32;

/// The later server may be a later version: only add to this.
#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    pub actor: String,
    pub uid: String,
    pub template_uid: String,
    pub provenance: Provenance,
    pub tier: i32,
    pub fidelity: i32,
    pub reason: String,
    pub fetched_bytes: u64,
    pub time: SystemTime,
    pub took: Option<Duration>,
    /// A capture has begun and has not been undone.
    pub is_held: bool,
    /// When each expires.
    pub holds: BTreeMap<String, SystemTime>,
    #[serde(default)]
    pub trust_bundles: Vec<BundleFile>,
    /// Its job's. A guest that was paused for the suspend that follows cannot tell it again.
    pub exit_code: Option<i32>,
    pub generation: Option<i64>,
    #[serde(default)]
    pub fails_over: bool,
}

/// A note that is kept with its sandbox from when the instance is running until it is stopped.
pub struct Notebook {
    sandbox: Arc<Sandbox>,
    note: Mutex<(Note, bool)>,
    pub wants_suspend: AtomicBool,
}

impl Notebook {
    pub fn new(sandbox: Arc<Sandbox>, note: Note) -> Arc<Self> {
        Arc::new(Self { sandbox, note: Mutex::new((note, false)), wants_suspend: AtomicBool::new(false) })
    }

    pub fn read<T>(&self, read: impl FnOnce(&Note) -> T) -> T {
        read(&self.note.lock().0)
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Note) -> T) -> io::Result<T> {
        let (note, is_kept) = &mut *self.note.lock();
        let outcome = change(note);
        if *is_kept {
            self.sandbox.note(&serde_json::to_vec(note)?)?;
        }
        Ok(outcome)
    }

    pub fn keep(&self) -> io::Result<()> {
        self.note.lock().1 = true;
        self.change(|_| ())
    }

    pub fn withdraw(&self) {
        self.note.lock().1 = false;
        self.sandbox.disown();
    }

    pub fn hold(&self, name: &str, duration: Duration) -> Result<(), Status> {
        let now = SystemTime::now();
        let change = self.change(|Note { holds, .. }| {
            holds.retain(|other, expiry| *expiry > now && other != name);
            if holds.len() >= MOST_HOLDS && !duration.is_zero() {
                return Err(Status::resource_exhausted(format!(
                    "an actor can have {MOST_HOLDS} holds; end one"
                )));
            }
            holds.extend((!duration.is_zero()).then(|| (name.to_owned(), now + duration)));
            Ok(())
        });
        change.map_err(failed)?
    }

    pub fn holds(&self) -> Vec<ate::Hold> {
        let now = SystemTime::now();
        self.read(|note| {
            let live = note.holds.iter().filter(|(_, expiry)| **expiry > now);
            live.map(|(name, expiry)| ate::Hold { name: name.clone(), expire_time: Some((*expiry).into()) })
                .collect()
        })
    }
}
