//! Sharing the host's disk. Sandboxes' disks are sparse files on it, and together may promise more than it has.
//!
//! A write that a sandbox's disk takes and the host's does not is lost. So as the host's fills, the sandboxes'
//! are left only as much free space as it has, and a workload gets `ENOSPC` while nothing is lost yet.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hibernal_sandbox::{Sandbox, blocking};

use crate::LocalNode;
use crate::instance::Running;
use crate::machine::{Machine, NEARLY_FULL_BYTES, memory_statistic};

const PERIOD: Duration = Duration::from_secs(1);
/// A disk that grows by more in a period takes a share of what is left.
const TRICKLE_BYTES: u64 = 1 << 20;

/// By actor uid.
type Sandboxes = Vec<(String, Arc<Sandbox>)>;

impl LocalNode {
    pub(crate) async fn watch_disks(self: Arc<Self>) {
        let mut sizes = HashMap::new();
        while self.closing.run_until_cancelled(tokio::time::sleep(PERIOD)).await.is_some() {
            self.writers.lock().retain(|running| running.strong_count() > 0);
            let writers: Vec<_> = self.writers.lock().iter().filter_map(Weak::upgrade).collect();
            // A frozen actor writes nothing, but must thaw to a current ration.
            let with_frozen = !sizes.is_empty() || self.machine.spare_disk_bytes() < NEARLY_FULL_BYTES;
            let awake: Sandboxes = (writers.into_iter())
                .filter(|running| with_frozen || running.meter.lock().frozen_since.is_none())
                .map(|running| (running.actor.uid.clone(), running.sandbox.clone()))
                .collect();
            let machine = self.machine.clone();
            sizes = match awake[..] {
                [] => HashMap::new(),
                _ => blocking(move || share_out(&machine, &awake, &sizes)).await,
            };
        }
    }

    /// Before a workload runs, which it would otherwise do for a period with an old ration or none.
    pub(crate) fn ration_disk(&self, running: &Arc<Running>) {
        let spare = self.machine.spare_disk_bytes();
        ration(&running.sandbox, Some(spare).filter(|spare| *spare < NEARLY_FULL_BYTES));
        self.writers.lock().push(Arc::downgrade(running));
    }
}

/// Blocks. Takes and gives what each disk holds, which is followed only while space is short.
fn share_out(machine: &Machine, awake: &Sandboxes, before: &HashMap<String, u64>) -> HashMap<String, u64> {
    // What sandboxes have written is not counted by the host's disk until it is flushed.
    let is_short = machine.spare_disk_bytes() < NEARLY_FULL_BYTES + memory_statistic("Dirty").unwrap_or(0);
    let (mut sizes, mut writers) = (HashMap::new(), 0);
    for (uid, sandbox) in awake {
        let Ok(disk) = sandbox.disk() else { continue };
        if is_short && let Ok(size) = disk.used_bytes() {
            if before.get(uid) != Some(&size) {
                // The sandbox remembers a failure, for its next snapshot.
                let _ = sandbox.check_writes();
            }
            writers += u64::from(before.get(uid).is_some_and(|before| size > before + TRICKLE_BYTES));
            sizes.insert(uid.clone(), size);
        }
        disk.give_back_freed();
    }
    let growth = |(uid, sandbox): &(String, Arc<Sandbox>)| {
        sandbox.disk().ok()?.used_bytes().ok()?.checked_sub(*sizes.get(uid)?)
    };
    // The workloads have gone on writing since they were flushed.
    let left = || machine.spare_disk_bytes().saturating_sub(awake.iter().filter_map(growth).sum());
    let share = is_short.then(|| left() / writers.max(1));
    awake.iter().for_each(|(_, sandbox)| ration(sandbox, share));
    sizes
}

fn ration(sandbox: &Sandbox, free_bytes: Option<u64>) {
    if let Ok(Err(error)) = sandbox.disk().map(|disk| disk.ration(free_bytes)) {
        tracing::warn!("cannot ration a sandbox's disk: {error}");
    }
}
