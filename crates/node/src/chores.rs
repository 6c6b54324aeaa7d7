//! Noticing what instances' policies and workloads ask for. The control plane does it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use hibernal_api::ate::Policy;
use hibernal_api::node::{Chore, Event};

use crate::LocalNode;
use crate::idle::Activity;
use crate::instance::Running;

const PERIOD: Duration = Duration::from_millis(250);
const REMINDER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Agenda {
    pub policy: Policy,
    told: Option<(Chore, Instant)>,
}

impl Agenda {
    fn should_tell(&mut self, chore: Option<Chore>) -> bool {
        if self.told.is_some_and(|(told, then)| chore == Some(told) && then.elapsed() < REMINDER) {
            return false;
        }
        self.told = chore.map(|chore| (chore, Instant::now()));
        chore.is_some()
    }
}

impl Running {
    pub fn chore(&self) -> Option<Chore> {
        self.fence.check().ok()?;
        if self.notebook.wants_suspend.load(Ordering::Relaxed) {
            return Some(Chore::Suspend);
        }
        let policy = self.agenda.lock().policy;
        // Sampling is not free, so only those with a timer pay for it.
        policy.freeze().or(policy.suspend()).or(policy.checkpoint())?;
        let Activity { idle_for, is_frozen, unsaved_for } = self.activity();
        let is_idle = |after: Option<Duration>| after.is_some_and(|after| idle_for >= after);
        if is_idle(policy.suspend()) {
            Some(Chore::SuspendIdle)
        } else if policy.checkpoint().zip(unsaved_for).is_some_and(|(period, unsaved)| unsaved >= period) {
            Some(Chore::Checkpoint)
        } else {
            (is_idle(policy.freeze()) && !is_frozen).then_some(Chore::Freeze)
        }
    }
}

impl LocalNode {
    pub(crate) async fn tell_of_chores(self: Arc<Self>) {
        while self.closing.run_until_cancelled(tokio::time::sleep(PERIOD)).await.is_some() {
            let instances: Vec<_> = self.instances.read().values().cloned().collect();
            for running in instances {
                let chore = running.chore();
                if running.agenda.lock().should_tell(chore) {
                    let _ = self.events.send((running.actor.clone(), Event::Due));
                }
            }
        }
    }
}
