//! Starts and stops the gateway.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::access::Warden;
use hibernal_api::entrance::{Directory, Waker};
use hibernal_proxy::{Http2Limits, Pools, Thread, Threads};

use crate::actor::Actor;
use crate::parking::Lot;
use crate::{EventSource, FrontEnd, accept};

/// The windows leave room for other streams while a few uploads are parked or slow.
const HTTP2: Http2Limits = Http2Limits { streams: 1024, windows: 16 };

#[derive(Clone)]
pub struct Config {
    /// The operator's, under which actors have host names.
    pub domain: Option<String>,
    /// How long a wake that fails for a passing reason is retried.
    pub park_budget: Duration,
    /// How many requests may wait for wakes. With 0 there is no limit, and only `ABORTED` is retried,
    /// for 15 s.
    pub park_max: usize,
    /// How long a request waits for a wake in progress.
    pub wake_timeout: Duration,
    pub front_end: Option<Arc<dyn FrontEnd>>,
    pub events: Option<Arc<dyn EventSource>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            domain: None,
            park_budget: Duration::from_secs(5),
            park_max: 1024,
            wake_timeout: Duration::from_secs(60),
            front_end: None,
            events: None,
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

/// What one thread works with.
pub struct Worker {
    pub thread: Thread,
    pub pools: Rc<Pools<Actor>>,
    pub domain: Option<String>,
    pub warden: Arc<dyn Warden>,
    pub lot: Arc<Lot>,
    pub front_end: Option<Arc<dyn FrontEnd>>,
    pub events: Option<Arc<dyn EventSource>>,
}

/// A running gateway. Dropping it cuts every connection.
pub struct Gateway(Arc<Threads<Worker>>);

impl Gateway {
    /// Serves `listeners` on threads of its own. Wakes run on the caller's tokio runtime.
    pub fn start(
        listeners: Vec<Listener>,
        config: Config,
        directory: Arc<dyn Directory>,
        waker: Arc<dyn Waker>,
        warden: Arc<dyn Warden>,
    ) -> io::Result<Self> {
        let caller = tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
        let lot = Lot::new(&config, directory, waker, caller);
        let Config { domain, front_end, events, .. } = config;
        let worker =
            move |thread| Worker { thread, pools: Rc::default(), domain, warden, lot, front_end, events };
        // The actors need the other half, and a busier thread does more for each wake-up.
        let gateway = Self(Threads::start("ingress", hibernal_api::cores().div_ceil(2), HTTP2, worker)?);
        listeners.into_iter().try_for_each(|listener| accept::start(listener, &gateway.0))?;
        Ok(gateway)
    }

    /// Stops accepting, gives open requests `grace` to finish, and cuts the rest.
    pub async fn shutdown(self, grace: Duration) {
        if !self.0.shutdown(grace).await {
            tracing::warn!("the gateway cut requests that were still open after {grace:?}");
        }
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.0.stop();
    }
}
