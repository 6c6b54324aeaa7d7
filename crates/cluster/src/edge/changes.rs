//! A member's copies of the control plane's epochs, kept by a stream from one replica.
//!
//! Replicas hear of a change at slightly different times. So the stream follows the replica that gives the
//! rulings, or one of them could repeat an old ruling after another had told of its end.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::FutureExt;
use hibernal_api::cached::Epoch;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tonic::Status;

use crate::Link;
use crate::proto::Topic;
use crate::proto::edge_client::EdgeClient;

const RETRY_PAUSE: Duration = Duration::from_millis(200);
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
const NOBODY: u64 = 0;

#[derive(Default)]
pub struct Changes {
    /// For tokens and certificates.
    pub access: Epoch,
    pub links: Epoch,
    pub ports: Epoch,
    pub rules: Epoch,
    pub credentials: Epoch,
    /// Ends whenever the stream begins anew, since a change may have been missed.
    pub stream: Epoch,
    /// Ends with each of the others.
    pub any: Epoch,
    replica: AtomicU64,
    answered_by_another: Notify,
}

impl Changes {
    #[cfg(test)]
    pub fn heard() -> Self {
        Self { replica: 1.into(), ..Self::default() }
    }

    pub fn are_heard(&self) -> bool {
        self.replica.load(Ordering::SeqCst) != NOBODY
    }

    pub fn ruled_by(&self, replica: u64) {
        if self.replica.load(Ordering::SeqCst) != replica {
            self.answered_by_another.notify_waiters();
        }
    }

    pub async fn follow(self: Arc<Self>, link: Link) {
        loop {
            let ended = self.hear(EdgeClient::new(link.clone())).await;
            if let Err(status) = ended {
                if self.replica.swap(NOBODY, Ordering::SeqCst) != NOBODY {
                    tracing::info!("what is remembered stands until control answers: {}", status.message());
                }
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// `Ok` if it is to begin again at once.
    async fn hear(&self, mut client: EdgeClient<Link>) -> Result<(), Status> {
        let opening = timeout(OPEN_TIMEOUT, client.watch_changes(())).await;
        let mut notices = opening.map_err(|_| Status::unavailable("it does not answer"))??.into_inner();
        let mut moved = pending().boxed();
        loop {
            let notice = tokio::select! {
                notice = notices.message() => notice?.ok_or_else(|| Status::unavailable("it is stopping"))?,
                () = &mut moved => return Ok(()),
            };
            match notice.topic() {
                Topic::Unspecified => {
                    self.stream.end();
                    self.replica.store(notice.replica, Ordering::SeqCst);
                    moved = self.answered_by_another.notified().boxed();
                }
                Topic::Access => [&self.access, &self.links].into_iter().for_each(Epoch::end),
                Topic::Links => self.links.end(),
                Topic::Ports => self.ports.end(),
                Topic::Rules => self.rules.end(),
                Topic::Credentials => self.credentials.end(),
            }
            self.any.end();
        }
    }
}
