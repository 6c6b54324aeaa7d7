//! The relays of other processes: reaching them, and knowing whether they are still there.
//!
//! Each has a gate, as an actor has, and one connection on which it sends a *pulse* every second. The gate
//! opens at the first. It closes when the relay says that it is leaving, or falls silent, and it is cut if
//! the silence lasts. A leaving relay closes no connection but waits for this side to, so no request can
//! cross its close. The gate also closes well before either side's certificate ends, and a new one takes over.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, SystemTime};

use hibernal_api::access::expiry_of;
use hibernal_api::cluster::Route;
use hibernal_api::gate::{Gate, Latch, Pass};
use hibernal_proxy::{Socket, Stream, read_ahead};
use parking_lot::Mutex;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsConnector;

/// The ALPN name of a connection that carries only the pulse.
pub const PULSE_PROTOCOL: &[u8] = b"hibernal-pulse/1";
const STAYING: u8 = b'.';
const LEAVING: u8 = b'!';
const PULSE_PERIOD: Duration = Duration::from_secs(1);
/// After this much silence, new requests ask the way again.
const DOUBT_AFTER: Duration = Duration::from_secs(3);
/// After this much, those under way are ended.
const LOSS_AFTER: Duration = Duration::from_secs(10);
/// Long enough for a lost SYN to be sent again.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const WARNING_PERIOD: Duration = Duration::from_secs(5);

/// Gives the TLS settings that show this member's certificate, and accept only the named worker's.
pub type Toward = Box<dyn Fn(&str) -> (ClientConfig, ServerName<'static>) + Send + Sync>;

pub struct Nodes {
    toward: Toward,
    runtime: Handle,
    known: Mutex<HashMap<Route, Weak<Node>>>,
    next_warning: Mutex<Instant>,
}

/// Its pulse is listened to for as long as a route or a link refers to it.
pub struct Node {
    pub route: Route,
    gate: Arc<Gate>,
    nodes: Arc<Nodes>,
    /// Set at the first pulse, or the failure to get one.
    tried: SetOnce<()>,
    /// Halfway to the end of the first connection's certificates. Later ones rest on no older.
    retirement: OnceLock<SystemTime>,
}

impl Nodes {
    pub fn new(toward: Toward, runtime: Handle) -> Arc<Self> {
        Arc::new(Self { toward, runtime, known: Mutex::default(), next_warning: Instant::now().into() })
    }

    /// One that is open, or is being tried.
    pub fn at(self: &Arc<Self>, route: Route) -> Arc<Node> {
        let mut known = self.known.lock();
        let found = known.get(&route).and_then(Weak::upgrade);
        if let Some(node) = found.filter(|node| !node.tried.initialized() || node.gate.is_open()) {
            return node;
        }
        if known.len() == known.capacity() {
            known.retain(|_, node| node.strong_count() > 0);
        }
        let node = Arc::new(Node {
            route,
            gate: Arc::default(),
            nodes: self.clone(),
            tried: SetOnce::new(),
            retirement: OnceLock::new(),
        });
        known.insert(node.route.clone(), Arc::downgrade(&node));
        self.runtime.spawn(node.clone().watch());
        node
    }

    fn warn(&self, Route { worker, relay }: &Route, error: &io::Error) {
        let mut next = self.next_warning.lock();
        if *next <= Instant::now() {
            *next = Instant::now() + WARNING_PERIOD;
            tracing::warn!("cannot reach the relay of worker {worker} at {relay}: {error}");
        }
    }
}

impl Node {
    pub fn admit(&self) -> Option<Pass> {
        self.gate.admit()
    }

    pub async fn admit_once_tried(&self) -> Option<Pass> {
        self.tried.wait().await;
        self.admit()
    }

    /// Its gate closes for no fault of the relay's.
    pub fn has_retired(&self) -> bool {
        self.retirement.get().is_some_and(|time| *time <= SystemTime::now())
    }

    /// After a failure, the routes to it are in doubt.
    pub async fn dial(&self) -> io::Result<Stream> {
        self.connect(None).await.inspect_err(|error| {
            self.nodes.warn(&self.route, error);
            self.gate.close();
        })
    }

    async fn connect(&self, protocol: Option<&[u8]>) -> io::Result<Stream> {
        let (mut tls, name) = (self.nodes.toward)(&self.route.worker);
        tls.alpn_protocols = protocol.into_iter().map(Vec::from).collect();
        let own = tls.client_auth_cert_resolver.resolve(&[], &[]);
        let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(&self.route.relay)).await??;
        stream.set_nodelay(true)?;
        let handshake = TlsConnector::from(Arc::new(tls)).connect(name, read_ahead(Socket::new(stream)));
        let stream = Box::new(timeout(HANDSHAKE_TIMEOUT, handshake).await??);
        let chains = [own.as_ref().map(|own| &own.cert[..]), stream.get_ref().1.peer_certificates()];
        if let Some(end) = chains.into_iter().filter_map(expiry_of).min() {
            let now = SystemTime::now();
            self.retirement.get_or_init(|| now + end.duration_since(now).unwrap_or_default() / 2);
        }
        Ok(Stream::Tls(stream))
    }

    async fn open(&self) -> io::Result<Stream> {
        let mut pulses = self.connect(Some(PULSE_PROTOCOL)).await?;
        if timeout(HANDSHAKE_TIMEOUT, pulses.read_u8()).await?? != STAYING {
            return Err(io::Error::other("it is leaving"));
        }
        self.gate.open();
        Ok(pulses)
    }

    async fn watch(self: Arc<Self>) {
        let opened = self.open().await;
        let _ = self.tried.set(());
        let (route, gate, nodes) = (self.route.clone(), self.gate.clone(), self.nodes.clone());
        let node = Arc::downgrade(&self);
        drop(self);
        let listening = async {
            let mut pulses = opened?;
            while node.strong_count() > 0 {
                let pulse = match timeout(DOUBT_AFTER, pulses.read_u8()).await {
                    Ok(pulse) => pulse?,
                    Err(_) => {
                        gate.close();
                        timeout(LOSS_AFTER - DOUBT_AFTER, pulses.read_u8()).await??
                    }
                };
                if pulse != STAYING || node.upgrade().is_some_and(|node| node.has_retired()) {
                    gate.close();
                }
            }
            io::Result::Ok(())
        };
        let unused = async {
            gate.closed().await;
            gate.drained().await;
        };
        tokio::select! {
            biased;
            ended = listening => ended.unwrap_or_else(|error| nodes.warn(&route, &error)),
            () = unused => {}
        }
        gate.cut();
    }
}

/// The relay's side, until the other hangs up.
pub async fn send_pulses(stream: impl AsyncRead + AsyncWrite, leaving: &Latch) -> io::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let sending = async {
        loop {
            let is_leaving = leaving.is_set();
            writer.write_u8(if is_leaving { LEAVING } else { STAYING }).await?;
            writer.flush().await?;
            if is_leaving {
                sleep(PULSE_PERIOD).await;
            } else {
                leaving.unless_set(sleep(PULSE_PERIOD)).await;
            }
        }
    };
    tokio::select! {
        failed = sending => failed,
        _ = reader.read_u8() => Ok(()),
    }
}
