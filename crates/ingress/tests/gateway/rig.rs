//! A gateway with its stand-ins, and clients for it.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use hibernal_api::access::{Admission, Proof, Warden};
use hibernal_api::cached::{BRIEFLY, Epoch};
use hibernal_api::entrance::{Directory, Entrance, Waker};
use hibernal_api::names::ActorKey;
use hibernal_ingress::{Config, Gateway, Listener};
use http::{Request, Response, request};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Code, Status};

use crate::app::App;

pub const TOKEN: &str = "open-sesame";
pub const ACTOR: &str = "demo/counter";

pub type Body = BoxBody<Bytes, io::Error>;

/// A stand-in for the node and the control plane, with one actor whose sandbox is this host's loopback.
#[derive(Default)]
pub struct Node {
    instance: Mutex<Option<Entrance>>,
    /// Held by a wake or a suspend; a test holds it to keep a wake in progress.
    pub operation: tokio::sync::Mutex<()>,
    /// What the next wakes fail with.
    pub failures: Mutex<VecDeque<Code>>,
    wakes: AtomicUsize,
}

impl Node {
    pub fn wakes(&self) -> usize {
        self.wakes.load(SeqCst)
    }

    pub fn instance(&self) -> Option<Entrance> {
        self.instance.lock().clone()
    }

    pub async fn suspend(&self) {
        let _operation = self.operation.lock().await;
        if let Some(entrance) = self.instance() {
            entrance.close();
            soon(entrance.drained()).await;
            entrance.cut();
            self.instance.lock().take();
        }
    }
}

impl Directory for Node {
    fn entrance(&self, actor: &ActorKey) -> Option<Entrance> {
        self.instance().filter(|_| actor.to_string() == ACTOR)
    }
}

#[async_trait::async_trait]
impl Waker for Node {
    async fn wake(&self, actor: &ActorKey) -> Result<(), Status> {
        self.wakes.fetch_add(1, SeqCst);
        let _operation = self.operation.lock().await;
        if actor.to_string() != ACTOR {
            return Err(Status::not_found("no such actor"));
        }
        if let Some(code) = self.failures.lock().pop_front() {
            return Err(Status::new(code, "scripted failure"));
        }
        self.instance.lock().get_or_insert_with(|| {
            let entrance = Entrance::new(IpAddr::V4(Ipv4Addr::LOCALHOST));
            entrance.open();
            entrance
        });
        Ok(())
    }
}

#[async_trait::async_trait]
impl Warden for Node {
    async fn admit(&self, proof: Proof<'_>, _: Option<(&ActorKey, u16)>) -> Result<Admission, Status> {
        match proof {
            Proof::Bearer(token) if token == TOKEN.as_bytes() => Ok(Admission {
                validity: Epoch::default().validity(BRIEFLY),
                link_expiry: None,
                is_public: false,
            }),
            _ => Err(Status::unauthenticated("hibernal-token is missing or wrong")),
        }
    }
}

pub struct Rig {
    pub gateway: Gateway,
    pub node: Arc<Node>,
    pub app: App,
    pub plain: SocketAddr,
    pub secure: SocketAddr,
    /// TLS, and nothing but CONNECT.
    pub connect_only: SocketAddr,
    trust: rustls::ClientConfig,
}

impl Rig {
    pub async fn start() -> Self {
        Self::with(App::start().await, |_| {})
    }

    pub fn with(app: App, adjust: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config::default();
        adjust(&mut config);
        Self::around(app, |listeners, node| {
            Gateway::start(listeners, config, node.clone(), node.clone(), node)
        })
    }

    pub fn around(app: App, start: impl FnOnce(Vec<Listener>, Arc<Node>) -> io::Result<Gateway>) -> Self {
        let (tls, trust) = tls_pair();
        let tls = Arc::new(tls);
        let listeners =
            [(None, false), (Some(tls.clone()), false), (Some(tls), true)].map(|(tls, connect_only)| {
                Listener { socket: std::net::TcpListener::bind("127.0.0.1:0").unwrap(), tls, connect_only }
            });
        let [plain, secure, connect_only] = listeners.each_ref().map(|it| it.socket.local_addr().unwrap());
        let node = Arc::new(Node::default());
        let gateway = start(listeners.into(), node.clone()).unwrap();
        Self { gateway, node, app, plain, secure, connect_only, trust }
    }

    pub async fn tcp(&self) -> TcpStream {
        let stream = TcpStream::connect(self.plain).await.unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }

    pub async fn http1(&self) -> Client {
        Client::over(self.tcp().await, false).await
    }

    pub async fn http2(&self) -> Client {
        Client::over(self.tcp().await, true).await
    }

    pub async fn tls(&self, address: SocketAddr, alpn: &str) -> Client {
        let mut config = self.trust.clone();
        config.alpn_protocols = vec![alpn.into()];
        let stream = TcpStream::connect(address).await.unwrap();
        let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
        let stream = connector.connect("localhost".try_into().unwrap(), stream).await.unwrap();
        assert_eq!(stream.get_ref().1.alpn_protocol(), Some(alpn.as_bytes()));
        Client::over(stream, alpn == "h2").await
    }

    /// HTTP/1.1 and HTTP/2, each with and without TLS.
    pub async fn clients(&self) -> [Client; 4] {
        let secure = self.secure;
        [
            self.http1().await,
            self.http2().await,
            self.tls(secure, "http/1.1").await,
            self.tls(secure, "h2").await,
        ]
    }

    /// A request with the three gateway headers.
    pub fn request(&self, method: &str, path: &str) -> request::Builder {
        bare(method, path)
            .header("hibernal-token", TOKEN)
            .header("ate-target-actor", ACTOR)
            .header("hibernal-port", self.app.port)
    }

    /// The status of a GET on a new connection.
    pub async fn get(&self, path: &str) -> u16 {
        self.http1().await.text(self.request("GET", path)).await.0
    }

    /// Sends a head, written out, with the gateway headers added.
    pub async fn raw(&self, start: &str) -> TcpStream {
        let port = self.app.port;
        let head = format!(
            "{start}\r\nhibernal-token: {TOKEN}\r\nate-target-actor: {ACTOR}\r\nhibernal-port: {port}\r\n\r\n"
        );
        let mut stream = self.tcp().await;
        stream.write_all(head.as_bytes()).await.unwrap();
        stream
    }
}

/// A server for `localhost`, and a client that trusts it.
pub fn tls_pair() -> (rustls::ServerConfig, rustls::ClientConfig) {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    let server = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], identity.signing_key.into());
    let client = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    (server.unwrap(), client.unwrap().with_root_certificates(roots).with_no_client_auth())
}

pub fn bare(method: &str, path: &str) -> request::Builder {
    Request::builder().method(method).uri(format!("http://app.example{path}"))
}

pub enum Client {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Client {
    pub async fn over(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, http2: bool) -> Self {
        if http2 {
            let (sender, connection) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
            tokio::spawn(connection);
            Self::Http2(sender)
        } else {
            let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.unwrap();
            tokio::spawn(connection.with_upgrades());
            Self::Http1(sender)
        }
    }

    pub async fn send(&mut self, request: request::Builder, body: Body) -> Response<Incoming> {
        let mut request = request.body(body).unwrap();
        match self {
            Self::Http2(sender) => soon(sender.send_request(request)).await.unwrap(),
            Self::Http1(sender) => {
                let uri = request.uri().clone();
                request.headers_mut().insert("host", uri.authority().unwrap().as_str().parse().unwrap());
                if let Some(path) = uri.path_and_query() {
                    *request.uri_mut() = path.clone().into();
                }
                soon(sender.ready()).await.unwrap();
                soon(sender.send_request(request)).await.unwrap()
            }
        }
    }

    pub async fn text(&mut self, request: request::Builder) -> (u16, String) {
        let (head, body) = self.send(request, full("")).await.into_parts();
        let body = soon(body.collect()).await.unwrap().to_bytes();
        (head.status.as_u16(), String::from_utf8(body.into()).unwrap())
    }
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(io::Error::other).boxed()
}

/// A body that the test feeds frame by frame.
pub fn channel() -> (mpsc::Sender<Frame<Bytes>>, Body) {
    let (sender, frames) = mpsc::channel(1);
    (sender, StreamBody::new(ReceiverStream::new(frames).map(Ok)).boxed())
}

/// Sends one message into an echoed stream and waits for it to come back.
pub async fn ping(upload: &mpsc::Sender<Frame<Bytes>>, download: &mut Incoming) {
    upload.send(Frame::data("ping".into())).await.unwrap();
    assert_eq!(soon(download.frame()).await.unwrap().unwrap().into_data().unwrap(), "ping");
}

pub async fn read_until(stream: &mut (impl AsyncRead + Unpin), end: &str) -> String {
    let mut text = String::new();
    while !text.ends_with(end) {
        text.push(soon(stream.read_u8()).await.unwrap_or_else(|e| panic!("{e} after {text:?}")).into());
    }
    text
}

pub async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    read_until(stream, "\r\n\r\n").await
}

pub async fn is_closed(stream: &mut TcpStream) -> bool {
    !matches!(soon(stream.read(&mut [0])).await, Ok(1))
}

/// Fails a test that would hang.
pub async fn soon<F: Future>(future: F) -> F::Output {
    tokio::time::timeout(Duration::from_secs(30), future).await.expect("timed out")
}

pub async fn until(condition: impl Fn() -> bool) {
    soon(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

/// Whether something that must not finish yet is still waiting after a moment.
pub async fn waits(future: impl Future) -> bool {
    tokio::time::timeout(Duration::from_millis(100), future).await.is_err()
}
