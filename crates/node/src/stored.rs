//! Giving up what the node keeps on disk: copies of snapshots, bases and runtimes.

use anyhow::Result;
use hibernal_api::ate::Tier;
use hibernal_api::node::{ActorId, SnapshotRef};
use hibernal_sandbox::{Spec, blocking};
use hibernal_snapshot::{Presence, snapshot_of};
use tonic::Status;

use crate::LocalNode;
use crate::errors::failed;

impl LocalNode {
    pub(crate) fn tier_at_rest(&self, actor: &ActorId, snapshot: &str) -> Tier {
        match self.machine.vault.presence(snapshot) {
            _ if self.pool.keeping.is_resident(&actor.uid, snapshot) => Tier::Resident,
            Presence::Plain => Tier::Local,
            Presence::Packed => Tier::Packed,
            Presence::Remote => Tier::Remote,
        }
    }

    pub(crate) async fn drop_copies(
        &self,
        actor: &ActorId,
        snapshot: &SnapshotRef,
        golden: Option<&SnapshotRef>,
        tier: Tier,
    ) -> Result<()> {
        if tier == Tier::Local {
            self.pool.keeping.drop_resident(&actor.uid).await;
            return Ok(());
        }
        let vault = self.machine.vault.clone();
        if vault.presence(&snapshot.uri) != Presence::Remote {
            let snapshot = vault.open(snapshot).await?;
            let golden = match golden {
                Some(golden) => Some(vault.open(golden).await?),
                None => None,
            };
            let to = if tier == Tier::Remote { Presence::Remote } else { Presence::Packed };
            blocking(move || vault.evict(&snapshot, golden.as_ref(), to)).await?;
        }
        self.pool.keeping.discard(|remains| remains.actor_uid == actor.uid).await;
        Ok(())
    }

    /// After a failed write, so that the next may succeed.
    pub(crate) async fn make_disk_room(&self) {
        if self.machine.spare_disk_bytes() < crate::machine::NEARLY_FULL_BYTES {
            self.pool.keeping.discard(|_| true).await;
            let vault = self.machine.vault.clone();
            blocking(move || vault.drop_plain()).await;
        }
    }

    pub(crate) async fn drop_derived(&self, uri: &str) -> Result<()> {
        if let Some(snapshot) = snapshot_of(uri) {
            self.pool.keeping.discard(|remains| remains.capture.uri == snapshot).await;
            let base = self.machine.bases.path(snapshot);
            if base.exists() {
                let is_on_it = |spec: &Spec| spec.containers[0].layers[0].starts_with(&base);
                self.pool.cool(|_, spec| is_on_it(spec)).await;
                blocking(move || std::fs::remove_dir_all(base)).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn retire(&self, name: &str) -> Result<(), Status> {
        let runtimes = &self.machine.runtimes;
        let needs_it = |spec: &Spec| spec.runtime.id.names().iter().any(|it| it == name);
        if runtimes.current().id.names().iter().any(|it| it == name) {
            return Err(Status::failed_precondition(format!("{name} is the current one")));
        }
        if let Some(user) = self.instances.read().values().find(|running| needs_it(running.sandbox.spec())) {
            return Err(Status::failed_precondition(format!(
                "actor {} is running on it; suspend it",
                user.actor.key
            )));
        }
        self.machine.retire_stored_runtime(name).await.map_err(failed)?;
        runtimes.retire(name).map_err(failed)?;
        self.pool.cool(|_, spec| needs_it(spec)).await;
        Ok(())
    }
}
