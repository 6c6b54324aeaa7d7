//! Starts and stops the gateway's threads.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use hibernal_api::entrance::{Directory, Latch, Token, Waker};
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

use crate::accept::{self, Inbox};
use crate::parking::Lot;
use crate::worker::{self, Shared};

/// Above tokio's 61, so that one batch of ready sockets is finished before the next is fetched.
const TASKS_BETWEEN_POLLS: u32 = 512;

#[derive(Debug, Clone)]
pub struct Config {
    /// What `hibernal-token` must carry.
    pub token: Token,
    /// How long a wake that fails for a passing reason is retried.
    pub park_budget: Duration,
    /// How many requests may wait for wakes. With 0 there is no limit, and only `ABORTED` is retried,
    /// for 15 s.
    pub park_max: usize,
    /// How long a request waits for a wake in progress.
    pub wake_timeout: Duration,
}

impl Config {
    /// The defaults.
    pub fn new(token: Token) -> Self {
        Self {
            token,
            park_budget: Duration::from_secs(5),
            park_max: 1024,
            wake_timeout: Duration::from_secs(60),
        }
    }
}

#[derive(Debug)]
pub struct Listener {
    pub socket: std::net::TcpListener,
    /// The gateway sets ALPN on its own copy.
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// Answers 405 to anything but CONNECT.
    pub connect_only: bool,
}

/// A running gateway. Dropping it cuts every connection.
pub struct Gateway {
    shared: Arc<Shared>,
    /// For each thread, its connections and tunnels.
    loads: Vec<TaskTracker>,
    threads: TaskTracker,
}

impl Gateway {
    /// Serves `listeners` on threads of its own. Wakes run on the caller's tokio runtime.
    pub fn start(
        listeners: Vec<Listener>,
        config: Config,
        directory: Arc<dyn Directory>,
        waker: Arc<dyn Waker>,
    ) -> io::Result<Self> {
        let caller = tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
        let shared = Arc::new(Shared {
            lot: Lot::new(&config, directory.clone(), waker, caller),
            token: config.token,
            directory,
            draining: Latch::default(),
            stopped: Latch::default(),
        });
        let mut gateway = Self { shared, loads: Vec::new(), threads: TaskTracker::new() };

        let mut inboxes = Vec::new();
        for index in 0..thread::available_parallelism()?.get() {
            let (sender, jobs) = mpsc::unbounded_channel();
            let load = TaskTracker::new();
            gateway.loads.push(load.clone());
            inboxes.push(Inbox { sender, load: load.clone() });
            gateway.spawn_thread(index, load, jobs)?;
        }
        accept::start(listeners, inboxes)?;
        Ok(gateway)
    }

    /// Stops accepting, gives open requests `grace` to finish, and cuts the rest.
    pub async fn shutdown(self, grace: Duration) {
        self.shared.draining.set();
        let drained = async {
            for load in &self.loads {
                load.close();
                load.wait().await;
            }
        };
        if tokio::time::timeout(grace, drained).await.is_err() {
            tracing::warn!("the gateway cut requests that were still open after {grace:?}");
        }
        self.shared.stopped.set();
        self.threads.close();
        self.threads.wait().await;
    }

    fn spawn_thread(
        &self,
        index: usize,
        load: TaskTracker,
        jobs: mpsc::UnboundedReceiver<worker::Job>,
    ) -> io::Result<()> {
        let (shared, running) = (self.shared.clone(), self.threads.token());
        let (report, started) = std::sync::mpsc::channel();
        thread::Builder::new().name(format!("ingress-{index}")).spawn(move || {
            let _running = running;
            let mut builder = tokio::runtime::Builder::new_current_thread();
            match builder.enable_all().event_interval(TASKS_BETWEEN_POLLS).build_local(Default::default()) {
                Ok(runtime) => {
                    let _ = report.send(Ok(()));
                    runtime.block_on(worker::run(shared, load, jobs));
                }
                Err(error) => drop(report.send(Err(error))),
            }
        })?;
        started.recv().map_err(io::Error::other)?
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.shared.stopped.set();
    }
}
