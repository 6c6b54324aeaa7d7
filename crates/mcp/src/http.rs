//! Streamable HTTP. It keeps no sessions and has no credential: each request acts with its own token.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use hibernal_api::access::bearer;
use hibernal_api::client::{Channel, with_bearer};
use http::header::{self, HeaderName};
use http::{HeaderValue, Method, Request, StatusCode};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use rmcp::model::RequestId;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde::Deserialize;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tonic::{Code, Status};

use crate::Settings;
use crate::caller::Caller;
use crate::handler::{Handler, Session};

pub const PATH: &str = "/mcp";
const SESSION_HEADER: HeaderName = HeaderName::from_static("mcp-session-id");
const MAX_BODY_BYTES: usize = 4 << 20;
/// Each carries one request at a time. More wait to be accepted.
const MAX_CONNECTIONS: usize = 512;
/// For each of a handshake, a request's head and its body.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// A connection that has shown no valid token by then is closed.
const STRANGERS_STAY: Duration = Duration::from_secs(15);
/// Out of file descriptors, accepting fails at once until a connection ends.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

type Response = http::Response<BoxBody<Bytes, Infallible>>;

pub struct Listener {
    pub socket: TcpListener,
    pub tls: Option<TlsAcceptor>,
    /// What the Host header may name, besides loopback.
    pub hosts: Vec<String>,
    /// The web pages that may call, as browsers write their origins.
    pub origins: Vec<String>,
}

/// Serves until `stop` comes. `anonymous` must add no credential, and show no client certificate.
pub fn serve(
    listener: Listener,
    anonymous: Channel,
    settings: Settings,
    stop: BoxFuture<'static, ()>,
) -> BoxFuture<'static, ()> {
    let Listener { socket, tls, hosts, origins } = listener;
    let mut config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_BODY_BYTES);
    config.allowed_hosts.extend(hosts);
    let handler = Handler::new(None);
    let each = handler.clone();
    let protocol = StreamableHttpService::new(move || Ok(each.clone()), Arc::default(), config);
    let door = Arc::new(Door { protocol, handler, anonymous, settings: Arc::new(settings), tls, origins });
    Box::pin(async move {
        tokio::select! {
            () = door.clone().accept(socket) => {}
            () = stop => {}
        }
        door.handler.cancel_all().await;
    })
}

struct Door {
    protocol: StreamableHttpService<Handler, NeverSessionManager>,
    handler: Handler,
    anonymous: Channel,
    settings: Arc<Settings>,
    tls: Option<TlsAcceptor>,
    origins: Vec<String>,
}

/// As much of a message as the door reads.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Envelope {
    method: String,
    params: Cancellation,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Cancellation {
    request_id: Option<RequestId>,
}

impl Door {
    async fn accept(self: Arc<Self>, socket: TcpListener) {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(place) = room.clone().acquire_owned().await {
            let Ok((stream, _)) = socket.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let door = self.clone();
            tokio::spawn(async move {
                door.converse(stream).await;
                drop(place);
            });
        }
    }

    /// A connection that fails is its client's to report.
    async fn converse(self: Arc<Self>, stream: TcpStream) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let stream = match &self.tls {
            Some(tls) => Either::Left(timeout(READ_TIMEOUT, tls.accept(stream)).await.ok()?.ok()?),
            None => Either::Right(stream),
        };
        let is_known = Arc::new(AtomicBool::new(false));
        let service = hyper::service::service_fn(|request| self.clone().answer(request, is_known.clone()));
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT);
        let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
        match timeout(STRANGERS_STAY, &mut connection).await {
            Err(_) if is_known.load(Ordering::Relaxed) => connection.await.ok(),
            _ => None,
        }
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        is_known: Arc<AtomicBool>,
    ) -> Result<Response, Infallible> {
        let Some(origin) = request.headers().get(header::ORIGIN).cloned() else {
            return Ok(self.admit(request, &is_known).await);
        };
        if !self.origins.iter().any(|allowed| allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes())) {
            return Ok(plain(StatusCode::FORBIDDEN, "this origin is not allowed; see --allow-origin"));
        }
        let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let is_preflight = request.method() == Method::OPTIONS;
        let mut response =
            if is_preflight { plain(StatusCode::OK, "") } else { self.admit(request, &is_known).await };
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, SESSION_HEADER.into());
        headers.extend(asked.map(|asked| (header::ACCESS_CONTROL_ALLOW_HEADERS, asked)));
        Ok(response)
    }

    async fn admit(&self, request: Request<Incoming>, is_known: &AtomicBool) -> Response {
        let (mut head, body) = request.into_parts();
        if head.uri.path() != PATH {
            return plain(StatusCode::NOT_FOUND, &format!("MCP is served at {PATH}"));
        }
        let text = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        let bearer = bearer(&head.headers).unwrap_or_default().to_owned();
        let session = text(SESSION_HEADER).map(|id| Session { bearer: bearer.clone(), id: id.into() });
        match self.authenticate(&bearer).await {
            Ok(caller) => head.extensions.insert(caller),
            Err(status) => return refusal(&status),
        };
        is_known.store(true, Ordering::Relaxed);
        let body = match timeout(READ_TIMEOUT, read(body)).await {
            Ok(Some(body)) => body,
            Ok(None) => return plain(StatusCode::PAYLOAD_TOO_LARGE, "a request may have up to 4 MiB"),
            Err(_) => return plain(StatusCode::REQUEST_TIMEOUT, "the request's body came too slowly"),
        };
        if let Some(session) = session.clone() {
            head.extensions.insert(session);
        }

        // Before revision 2026-07-28 a client cancels with a request of its own, which rmcp ignores unless
        // it keeps sessions. An id that the client repeats is enough to find the call.
        let Envelope { method, params } = serde_json::from_slice(&body).unwrap_or_default();
        let mut response = self.protocol.handle(Request::from_parts(head, Full::new(body))).await;
        match (method.as_str(), session.zip(params.request_id)) {
            _ if !response.status().is_success() => {}
            ("notifications/cancelled", Some((session, request))) => self.handler.cancel(session, request),
            ("initialize", _) => {
                let id = HeaderValue::try_from(uuid::Uuid::new_v4().to_string());
                response.headers_mut().extend(id.map(|id| (SESSION_HEADER, id)));
            }
            _ => {}
        }
        response
    }

    async fn authenticate(&self, bearer: &str) -> Result<Caller, Status> {
        if bearer.is_empty() {
            return Err(Status::unauthenticated("there is no token"));
        }
        let caller = Caller::new(with_bearer(&self.anonymous, bearer.as_bytes())?, self.settings.clone());
        caller.sign_in().await?;
        Ok(caller)
    }
}

/// `None` if it is too long, or its sender has left.
fn read(body: Incoming) -> BoxFuture<'static, Option<Bytes>> {
    Box::pin(async { Some(Limited::new(body, MAX_BODY_BYTES).collect().await.ok()?.to_bytes()) })
}

/// The caller may be a stranger, so it does not say where the API is.
fn refusal(status: &Status) -> Response {
    if status.code() != Code::Unauthenticated {
        eprintln!("cannot check a token: {}", status.message());
        return plain(
            StatusCode::SERVICE_UNAVAILABLE,
            "cannot check the token with Hibernal's API; try again",
        );
    }
    let advice = "send a valid Hibernal token as \"Authorization: Bearer TOKEN\"";
    let mut response = plain(StatusCode::UNAUTHORIZED, advice);
    response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    response
}

fn plain(status: StatusCode, text: &str) -> Response {
    let mut response = Response::new(Full::from(text.to_owned()).boxed());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}
