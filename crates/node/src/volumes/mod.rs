//! The external volumes that are mounted on this node.
//!
//! Each has a directory, and in it a receipt that is synced before its driver is called and removed once
//! nothing is mounted. Nothing here removes a tree: one wrong about a mount would empty a volume.

pub mod neighbours;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hibernal_api::ate::SnapshotFidelity;
use hibernal_api::fidelity::Ceiling;
use hibernal_api::node::{Instance, Origin, WakeError, WakeRequest};
use hibernal_api::volumes::Attachment;
use hibernal_api::weak_map::WeakMap;
use hibernal_csi::NodePlugin;
use hibernal_sandbox::{Tree, blocking, create_private_dir};
use hibernal_snapshot::Snapshot;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tonic::Status;

use crate::LocalNode;
use crate::errors::failed;
use crate::launch::NOT_RESTORED;

const RECEIPT: &str = "receipt-1.json";
const STAGING: &str = "staging";
const TARGET: &str = "target";
const SWEEP_PERIOD: Duration = Duration::from_secs(15);
const FILES_GONE: Ceiling = Ceiling {
    fidelity: SnapshotFidelity::Rootfs,
    reason: "its memory would not restore over its external volumes, as when a file that it had open is gone",
};

/// Where each of an actor's volumes is mounted, by name.
pub type Mounted = BTreeMap<String, PathBuf>;

pub struct Volumes {
    /// It holds a directory `UID.NAME` for each volume. Drivers must see it at the same path.
    dir: PathBuf,
    /// By actor uid.
    turns: WeakMap<String, Mutex<()>>,
}

/// What unmounting needs.
#[derive(Serialize, Deserialize)]
struct Receipt {
    socket: String,
    volume_id: String,
}

impl Volumes {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, turns: WeakMap::default() }
    }

    pub fn mounted_for(&self, request: &WakeRequest) -> Mounted {
        let names = request.volumes.iter().map(|it| &it.volume.name);
        names.map(|name| (name.clone(), self.place(&request.actor.uid, name).join(TARGET))).collect()
    }

    /// The actor must have no sandbox.
    pub async fn unmount(&self, uid: &str) -> Result<(), Status> {
        let turn = self.turn(uid);
        let _turn = turn.lock().await;
        self.unmount_all(uid).await
    }

    async fn mount_all(&self, uid: &str, volumes: &[Attachment]) -> Result<(), Status> {
        // A mount from an earlier attachment would pass for this one's.
        self.unmount_all(uid).await?;
        for attachment in volumes {
            mount(self.place(uid, &attachment.volume.name), attachment).await?;
        }
        Ok(())
    }

    async fn unmount_all(&self, uid: &str) -> Result<(), Status> {
        let mut outcome = Ok(());
        for (_, name) in self.list().map_err(failed)?.iter().filter(|(owner, _)| owner == uid) {
            outcome = outcome.and(unmount(&self.place(uid, name), name).await);
        }
        outcome
    }

    /// Each volume's actor uid and name.
    fn list(&self) -> io::Result<Vec<(String, String)>> {
        let mut volumes = Vec::new();
        for entry in unless_absent(fs::read_dir(&self.dir))?.into_iter().flatten() {
            let name = entry?.file_name();
            let parts = name.to_str().and_then(|name| name.split_once('.'));
            let ours = parts.filter(|(uid, _)| uid.parse::<uuid::Uuid>().is_ok());
            volumes.extend(ours.map(|(uid, name)| (uid.into(), name.into())));
        }
        Ok(volumes)
    }

    fn place(&self, uid: &str, name: &str) -> PathBuf {
        self.dir.join(format!("{uid}.{name}"))
    }

    fn turn(&self, uid: &str) -> Arc<Mutex<()>> {
        self.turns.get_or(uid.into(), Mutex::default)
    }
}

impl LocalNode {
    /// If it fails, the control plane has the volumes unmounted.
    pub(crate) async fn wake_over_volumes(&self, request: &WakeRequest) -> Result<Instance, WakeError> {
        let turn = self.volumes.turn(&request.actor.uid);
        let _turn = turn.lock().await;
        self.volumes.mount_all(&request.actor.uid, &request.volumes).await.map_err(WakeError::Refused)?;
        match self.wake_within_span(request).await {
            // gVisor opens anew, by its path, each file that the memory has open. It fails if one is gone,
            // and dies without a word if one is of another kind. No revert would bring them back.
            Err(WakeError::Crashed(crash)) if crash.message.starts_with(NOT_RESTORED) => {
                tracing::warn!("actor {} starts anew: {}", request.actor.key, crash.message.escape_debug());
                let mut anew = request.clone();
                match &mut anew.origin {
                    Origin::Snapshot(_, ceiling) => *ceiling = FILES_GONE,
                    _ => anew.template.golden = None,
                }
                self.wake_within_span(&anew).await
            }
            woken => woken,
        }
    }

    /// Unmounts what the control plane will not ask about, having taken this node for dead.
    pub(crate) async fn keep_sweeping_volumes(self: Arc<Self>) {
        loop {
            let owners = self.volumes.list().unwrap_or_default().into_iter().map(|(uid, _)| uid);
            for uid in BTreeSet::from_iter(owners) {
                let turn = self.volumes.turn(&uid);
                let Ok(_turn) = turn.try_lock() else { continue };
                let is_in_use = self.instances.read().values().any(|running| running.actor.uid == uid);
                if !is_in_use && let Err(error) = self.volumes.unmount_all(&uid).await {
                    tracing::warn!("cannot unmount for actor {uid}: {}", error.message());
                }
            }
            tokio::time::sleep(SWEEP_PERIOD).await;
        }
    }
}

/// Only a golden snapshot has files under an external volume's name: those that its build wrote to its
/// scratch directory. Its memory and its root would count on them, and an actor's volume starts empty.
pub fn why_unusable(snapshot: &Snapshot, mounted: &Mounted) -> Option<String> {
    let has_files = |name: &&String| {
        // The first entry is the directory itself.
        snapshot.manifest().tree(&Tree::Volume(name).name()).is_some_and(|tree| tree.entries > 1)
    };
    mounted
        .keys()
        .find(has_files)
        .map(|name| format!("its template's golden build wrote to the external volume {name}"))
}

/// Blocks. No snapshot may remember a write that the loss of this node would undo.
pub fn sync(mounted: &Path) -> Result<()> {
    let synced = File::open(mounted).and_then(|root| Ok(rustix::fs::syncfs(root)?));
    synced.context("cannot sync an external volume")
}

async fn mount(place: PathBuf, attachment: &Attachment) -> Result<(), Status> {
    let Attachment { volume, socket, is_new, .. } = attachment;
    let mut plugin = NodePlugin::connect(socket).await.map_err(|it| it.about(&volume.name))?;
    let (staging, target) = (path_in(&place, STAGING), path_in(&place, TARGET));
    let receipt = Receipt { socket: socket.clone(), volume_id: volume.id.clone() };
    blocking(move || keep(&place, &receipt)).await.map_err(failed)?;
    plugin.mount(attachment, &staging, &target).await.map_err(|it| it.about(&volume.name))?;
    let is_new = *is_new;
    (blocking(move || accept(&target, is_new)).await)
        .map_err(|error| Status::failed_precondition(format!("volume {}: {error:#}", volume.name)))
}

fn keep(place: &Path, receipt: &Receipt) -> io::Result<()> {
    create_private_dir(&place.join(STAGING))?;
    let mut file = File::create(place.join(RECEIPT))?;
    file.write_all(&serde_json::to_vec(receipt)?)?;
    file.sync_all()?;
    place.ancestors().take(2).try_for_each(|dir| File::open(dir)?.sync_all())
}

fn accept(target: &str, is_new: bool) -> Result<()> {
    let found = rustix::fs::statx(CWD, target, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
    // Otherwise the actor would write to the node's own disk, and lose it all when it moved.
    ensure!(
        found.is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)),
        "its driver's mount cannot be seen at {target}; share --volume-dir with the driver, with mount propagation"
    );
    // As for a durable directory. Some file systems have no modes, or squash root.
    if is_new && let Err(error) = fs::set_permissions(target, Permissions::from_mode(0o777)) {
        tracing::debug!("cannot open {target} to every user: {error}");
    }
    Ok(())
}

async fn unmount(place: &Path, name: &str) -> Result<(), Status> {
    let receipt = unless_absent(fs::read(place.join(RECEIPT))).map_err(failed)?;
    let remove = |path: PathBuf| async { blocking(move || remove_mount_point(&path)).await.map_err(failed) };
    // One that was cut short was followed by no call.
    if let Some(Receipt { socket, volume_id }) = receipt.and_then(|it| serde_json::from_slice(&it).ok()) {
        let about = |error: hibernal_csi::Error| error.about(name);
        let mut plugin = NodePlugin::connect(&socket).await.map_err(about)?;
        plugin.unpublish(&volume_id, &path_in(place, TARGET)).await.map_err(about)?;
        remove(place.join(TARGET)).await?;
        plugin.unstage(&volume_id, &path_in(place, STAGING)).await.map_err(about)?;
    }
    remove(place.join(STAGING)).await?;
    unless_absent(fs::remove_file(place.join(RECEIPT))).map_err(failed)?;
    remove(place.to_owned()).await
}

/// This fails while anything is mounted on it here. It also unmounts the copies in the namespaces of
/// sandboxes that were made meanwhile, which would keep the volume's file system alive.
fn remove_mount_point(path: &Path) -> Result<()> {
    match unless_absent(fs::remove_dir(path)) {
        // Its driver left something there.
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
        removed => removed.map(drop).with_context(|| format!("cannot remove {}", path.display())),
    }
}

fn path_in(place: &Path, name: &str) -> String {
    place.join(name).to_string_lossy().into_owned()
}

fn unless_absent<T>(found: io::Result<T>) -> io::Result<Option<T>> {
    found.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}
