//! Putting in order the calls about one actor, which may come late and from any replica.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::names::ActorKey;
use hibernal_api::node::ActorId;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::Status;

/// An actor's fence is remembered for at least this long after its last call.
const MEMORY: Duration = Duration::from_secs(3600);

pub enum Purpose {
    Wake(CancellationToken),
    /// Its caller will act on the answer, so no wake that it overtook may follow it.
    Look,
    /// The same, and it calls off a wake that is under way.
    Stop,
    Other,
}

pub struct Turns(Mutex<Book>);

struct Book {
    queues: HashMap<ActorKey, Arc<tokio::sync::Mutex<()>>>,
    /// By uid.
    fences: HashMap<String, Fence>,
    swept: Instant,
}

struct Fence {
    highest: i64,
    bars_wakes: bool,
    wake: Option<CancellationToken>,
    queue: Arc<tokio::sync::Mutex<()>>,
    used: Instant,
}

impl Turns {
    pub fn new() -> Self {
        Self(Mutex::new(Book { queues: HashMap::new(), fences: HashMap::new(), swept: Instant::now() }))
    }

    /// ABORTED if a later call has come, before this one or while it waited.
    pub async fn take(
        &self,
        actor: &ActorId,
        fence: i64,
        purpose: Purpose,
    ) -> Result<OwnedMutexGuard<()>, Status> {
        let queue = self.0.lock().enter(actor, fence, &purpose)?.queue.clone();
        let turn = queue.lock_owned().await;
        let mut book = self.0.lock();
        let known = book.enter(actor, fence, &purpose)?;
        known.wake = if let Purpose::Wake(cancel) = purpose { Some(cancel) } else { None };
        Ok(turn)
    }
}

impl Book {
    fn enter(&mut self, actor: &ActorId, fence: i64, purpose: &Purpose) -> Result<&mut Fence, Status> {
        let used = Instant::now();
        if used - self.swept > MEMORY / 4 {
            self.swept = used;
            self.fences.retain(|_, it| used - it.used < MEMORY || it.queue.try_lock().is_err());
            self.queues.retain(|_, queue| Arc::strong_count(queue) > 1);
        }
        let known = self.fences.entry(actor.uid.clone()).or_insert_with(|| {
            let queue = self.queues.entry(actor.key.clone()).or_default().clone();
            Fence { highest: fence, bars_wakes: false, wake: None, queue, used }
        });
        if fence > known.highest {
            (known.highest, known.bars_wakes) = (fence, false);
        }
        if fence < known.highest || (known.bars_wakes && matches!(purpose, Purpose::Wake(_))) {
            return Err(Status::aborted(format!("another operation on {} came first; try again", actor.key)));
        }
        known.used = used;
        known.bars_wakes |= matches!(purpose, Purpose::Look | Purpose::Stop);
        if let (Purpose::Stop, Some(wake)) = (purpose, &known.wake) {
            wake.cancel();
        }
        Ok(known)
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::FutureExt;

    use super::*;

    fn actor(uid: &str) -> ActorId {
        ActorId { key: "demo/one".parse().unwrap(), uid: uid.into() }
    }

    fn wake() -> Purpose {
        Purpose::Wake(CancellationToken::new())
    }

    #[tokio::test(start_paused = true)]
    async fn a_late_call_loses_for_as_long_as_the_fence_is_remembered() {
        let (turns, one) = (Turns::new(), actor("1"));
        for purpose in [Purpose::Look, Purpose::Stop] {
            let fence = if matches!(purpose, Purpose::Look) { 5 } else { 6 };
            assert!(turns.take(&one, fence, wake()).await.is_ok());
            assert!(turns.take(&one, fence, purpose).await.is_ok());
            assert!(turns.take(&one, fence, Purpose::Other).await.is_ok());
            assert_eq!(turns.take(&one, fence, wake()).await.unwrap_err().code(), tonic::Code::Aborted);
        }
        tokio::time::advance(MEMORY / 2).await;
        assert!(turns.take(&one, 5, Purpose::Stop).await.is_err());
        assert!(turns.take(&actor("2"), 1, wake()).await.is_ok());

        tokio::time::advance(MEMORY * 2).await;
        assert!(turns.take(&actor("3"), 1, wake()).await.is_ok());
        assert_eq!(turns.0.lock().fences.len(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stop_calls_off_a_wake_waits_for_it_and_overtakes_what_was_queued() {
        let (turns, one, namesake, cancel) = (Turns::new(), actor("1"), actor("2"), CancellationToken::new());
        let waking = turns.take(&one, 1, Purpose::Wake(cancel.clone())).await.unwrap();
        let mut queued = pin!(turns.take(&one, 1, Purpose::Other));
        assert!(queued.as_mut().now_or_never().is_none());
        assert!(turns.take(&namesake, 1, Purpose::Stop).now_or_never().is_none());
        assert!(!cancel.is_cancelled());

        let mut stopping = pin!(turns.take(&one, 2, Purpose::Stop));
        assert!(stopping.as_mut().now_or_never().is_none() && cancel.is_cancelled());
        drop(waking);
        assert!(queued.await.is_err() && stopping.await.is_ok());
    }
}
