//! Checkpoints that a workload asks for.

use hibernal_api::node::{ActorId, Event};
use hyper::StatusCode;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};
use tonic::{Code, Status};

use super::Answer;
use crate::Events;

/// Each is followed by a rest as long as it took, since the node's share of the work is in no cgroup.
pub struct Checkpoints<'a> {
    actor: &'a ActorId,
    events: &'a Events,
    /// `None` while one is under way.
    rest_until: Mutex<Option<Instant>>,
}

impl<'a> Checkpoints<'a> {
    pub fn new(actor: &'a ActorId, events: &'a Events) -> Self {
        Self { actor, events, rest_until: Mutex::new(Some(Instant::now())) }
    }

    pub fn is_busy(&self) -> bool {
        self.rest_until.lock().is_none()
    }

    pub async fn take(&self) -> Answer {
        let rest_until = self.rest_until.lock().take();
        sleep_until(rest_until.unwrap_or_else(Instant::now)).await;
        let (started, (tell, saved)) = (Instant::now(), oneshot::channel());
        let _ = self.events.send((self.actor.clone(), Event::AskedForCheckpoint(tell)));
        let saved = saved.await.unwrap_or_else(|_| Err(Status::unavailable("the server is stopping")));
        *self.rest_until.lock() = Some(Instant::now() + started.elapsed());
        match saved {
            Ok(generation) => (StatusCode::OK, format!("{generation}\n")),
            Err(full) if full.code() == Code::ResourceExhausted => (
                StatusCode::INSUFFICIENT_STORAGE,
                "there is no room for it, in its quota or on the node\n".into(),
            ),
            // The cause may name the node's files, so it goes to the lifecycle log alone.
            Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "it was not saved; try again\n".into()),
        }
    }
}
