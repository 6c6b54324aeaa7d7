//! Starts and stops the gateway.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hibernal_api::access::{Admission, Proof, Warden};
use hibernal_api::cluster::Router;
use hibernal_api::entrance::{Directory, PodRouter, Waker};
use hibernal_api::names::ActorKey;
use hibernal_proxy::{Http2Limits, Pools, Thread, Threads};
use tokio::runtime::Handle;
use tonic::Status;

use crate::finder::{Alone, Finder, Pods, Relaying, Routes};
use crate::nodes::{Nodes, Toward};
use crate::parking::Lot;
use crate::server::Server;
use crate::{EventSource, FrontEnd, OpenTo, accept};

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

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Alone,
    Gateway,
    Relay,
    Router(OpenTo),
}

/// What one thread works with.
pub struct Worker {
    pub thread: Thread,
    pub pools: Rc<Pools<Server>>,
    pub domain: Option<String>,
    pub warden: Arc<dyn Warden>,
    pub lot: Arc<Lot>,
    /// Whether users' requests go to relays.
    pub hands_on: bool,
    /// Set if requests name Sandboxes, and not actors.
    pub router: Option<OpenTo>,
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
        Self::new(Role::Alone, config, Box::new(Alone { directory, waker }), warden)?.listen(listeners)
    }

    /// The same for a cluster, where every actor is behind a node's relay.
    pub fn start_in_cluster(
        listeners: Vec<Listener>,
        config: Config,
        router: Arc<dyn Router>,
        warden: Arc<dyn Warden>,
        toward: Toward,
    ) -> io::Result<Self> {
        let routes = Routes::new(router, Nodes::new(toward, runtime()?));
        Self::new(Role::Gateway, config, Box::new(routes), warden)?.listen(listeners)
    }

    /// The relay of the node that is `worker`. It serves whoever `tls` accepts, and checks nothing more.
    pub fn start_relay(
        socket: std::net::TcpListener,
        tls: rustls::ServerConfig,
        config: Config,
        worker: String,
        directory: Arc<dyn Directory>,
        router: Arc<dyn Router>,
        toward: Toward,
    ) -> io::Result<Self> {
        let finder = Relaying { worker, directory, router, nodes: Nodes::new(toward, runtime()?) };
        let relay = Self::new(Role::Relay, config, Box::new(finder), Arc::new(NoUsers))?;
        accept::start_relay(socket, tls, &relay.0)?;
        Ok(relay)
    }

    /// The router of the Pod model, whose requests name Sandboxes.
    pub fn start_router(
        listeners: Vec<Listener>,
        config: Config,
        open_to: OpenTo,
        pods: Arc<dyn PodRouter>,
        warden: Arc<dyn Warden>,
    ) -> io::Result<Self> {
        Self::new(Role::Router(open_to), config, Box::new(Pods(pods)), warden)?.listen(listeners)
    }

    fn new(role: Role, config: Config, finder: Box<dyn Finder>, warden: Arc<dyn Warden>) -> io::Result<Self> {
        let lot = Lot::new(&config, finder, runtime()?);
        let Config { domain, front_end, events, .. } = config;
        let (hands_on, cores) = (role == Role::Gateway, hibernal_api::cores());
        let router = if let Role::Router(open_to) = role { Some(open_to) } else { None };
        let worker = move |mut thread: Thread| {
            thread.waits_for_clients = role == Role::Relay;
            Worker { thread, pools: Rc::default(), domain, warden, lot, hands_on, router, front_end, events }
        };
        // Actors need the other half, and a busier thread does more for each wake-up.
        let threads = if hands_on || router.is_some() { cores } else { cores.div_ceil(2) };
        Threads::start("ingress", threads, HTTP2, worker).map(Self)
    }

    fn listen(self, listeners: Vec<Listener>) -> io::Result<Self> {
        listeners.into_iter().try_for_each(|listener| accept::start(listener, &self.0))?;
        Ok(self)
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

fn runtime() -> io::Result<Handle> {
    Handle::try_current().map_err(io::Error::other)
}

struct NoUsers;

#[async_trait]
impl Warden for NoUsers {
    async fn admit(&self, _: Proof<'_>, _: Option<(&ActorKey, u16)>) -> Result<Admission, Status> {
        Err(Status::permission_denied("a relay serves no users"))
    }
}
