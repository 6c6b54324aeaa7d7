//! What the control plane has measured: its metrics, and the latest wakes.

use std::collections::VecDeque;

use hibernal_api::access::Role;
use hibernal_api::ate::{ActorState, ObjectRef, Wake};
use hibernal_api::hibernal::ActorWake;
use hibernal_telemetry::metrics::METRICS;
use parking_lot::Mutex;

use crate::Control;
use crate::access::Caller;
use crate::errors::{OnRecord, Result};

const WAKES_KEPT: usize = 2000;
const STATES: [ActorState; 7] = [
    ActorState::Suspended,
    ActorState::Resuming,
    ActorState::Running,
    ActorState::Suspending,
    ActorState::Reverting,
    ActorState::Crashed,
    ActorState::Deleting,
];

#[derive(Default)]
pub struct Wakes(Mutex<VecDeque<ActorWake>>);

impl Wakes {
    pub fn add(&self, actor: ObjectRef, wake: Wake) {
        let mut wakes = self.0.lock();
        if wakes.len() == WAKES_KEPT {
            wakes.pop_front();
        }
        wakes.push_back(ActorWake { actor: Some(actor), wake: Some(wake) });
    }

    /// Of every atespace, if it is empty.
    pub fn list(&self, atespace: &str) -> Vec<ActorWake> {
        let is_wanted = |it: &&ActorWake| it.actor.as_ref().is_some_and(|actor| actor.atespace == atespace);
        self.0.lock().iter().filter(|it| atespace.is_empty() || is_wanted(it)).cloned().collect()
    }
}

impl Control {
    pub(crate) async fn metrics(&self, caller: &Caller) -> Result<String> {
        self.require(caller.user(), Role::Viewer, "").await?;
        for state in STATES {
            let count = self.store.count_actors_in(state).await.or_internal()?;
            METRICS.actors.of([state.as_str_name().trim_start_matches("ACTOR_STATE_")]).set(count);
        }
        METRICS.uploading_actors.set(self.uploads.count() as i64);
        Ok(METRICS.text())
    }
}
