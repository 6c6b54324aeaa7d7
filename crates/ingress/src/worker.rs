//! What one of the gateway's threads owns, and what all of them share.

use std::rc::Rc;
use std::sync::Arc;

use hibernal_api::entrance::{Directory, Latch, Token};
use hyper_util::server::conn::auto;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio_util::task::TaskTracker;

use crate::connection::{self, LocalExecutor};
use crate::parking::Lot;
use crate::pool::Pools;

pub struct Shared {
    pub token: Token,
    pub directory: Arc<dyn Directory>,
    pub lot: Arc<Lot>,
    /// Accept nothing more, and close each connection once it is idle.
    pub draining: Latch,
    /// End the threads, and all their tasks with them.
    pub stopped: Latch,
}

pub struct Worker {
    pub shared: Arc<Shared>,
    pub http: auto::Builder<LocalExecutor>,
    pub pools: Rc<Pools>,
    /// Counts this thread's connections and tunnels, for balancing and for shutdown.
    pub load: TaskTracker,
}

/// Starts something on a worker's thread.
pub type Job = Box<dyn FnOnce(&Rc<Worker>) + Send>;

pub async fn run(shared: Arc<Shared>, load: TaskTracker, mut jobs: mpsc::UnboundedReceiver<Job>) {
    let http = connection::server();
    let worker = Rc::new(Worker { shared: shared.clone(), http, pools: Rc::default(), load });
    spawn_local(async move {
        while let Some(job) = jobs.recv().await {
            job(&worker);
        }
    });
    shared.stopped.unless_set(std::future::pending::<()>()).await;
}
