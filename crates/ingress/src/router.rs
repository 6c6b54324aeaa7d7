//! Agent Sandbox's router: a request names a Sandbox by `X-Sandbox-*` headers, and goes to its Pod.

use std::net::IpAddr;

use bytes::Bytes;
use hibernal_api::access::bearer;
use hibernal_api::hosts::{Target, parse_port};
use hibernal_api::names::Label;
use hibernal_proxy::headers::{authority, only_value, protocol};
use hibernal_proxy::{Busy, Protocol, Refusal, Reply, Upload};
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, ORIGIN, UPGRADE, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode};
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::admission::Public;
use crate::server::Server;
use crate::session::{Answer, Session, outgoing};
use crate::target;

const DEFAULT_NAMESPACE: &str = "default";
const DEFAULT_PORT: u16 = 8888;

static ID: HeaderName = HeaderName::from_static("x-sandbox-id");
static NAMESPACE: HeaderName = HeaderName::from_static("x-sandbox-namespace");
static PORT: HeaderName = HeaderName::from_static("x-sandbox-port");
static POD_IP: HeaderName = HeaderName::from_static("x-sandbox-pod-ip");
static UID: HeaderName = HeaderName::from_static("x-sandbox-uid");

/// Who needs no token.
#[derive(Clone, Copy, PartialEq)]
pub enum OpenTo {
    Nobody,
    /// That is where `kubectl port-forward` comes from.
    Loopback,
    Everyone,
}

/// The client of one connection.
pub struct Caller {
    address: HeaderValue,
    scheme: HeaderValue,
    needs_token: bool,
}

impl Caller {
    pub fn new(address: IpAddr, is_secure: bool, open_to: OpenTo) -> Self {
        let address = address.to_canonical();
        Self {
            address: address.to_string().try_into().expect("an address is ASCII"),
            scheme: HeaderValue::from_static(if is_secure { "https" } else { "http" }),
            needs_token: match open_to {
                OpenTo::Nobody => true,
                OpenTo::Loopback => !address.is_loopback(),
                OpenTo::Everyone => false,
            },
        }
    }
}

impl Session {
    pub async fn route(
        &self,
        caller: &Caller,
        busy: Busy,
        head: &mut Parts,
        body: Upload,
    ) -> Response<Reply<Server>> {
        if head.method == Method::GET && head.uri.path() == "/healthz" {
            return in_json(StatusCode::OK, &json!({"status": "ok"}));
        }
        let protocol = protocol(&head.headers);
        self.forward_to_pod(caller, busy, head, body)
            .await
            .unwrap_or_else(|refusal| refuse(&refusal, protocol))
    }

    async fn forward_to_pod(&self, caller: &Caller, busy: Busy, head: &mut Parts, body: Upload) -> Answer {
        if head.method == Method::CONNECT {
            return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "the router opens no tunnels"));
        }
        if let Some(token) = bearer(&head.headers).and_then(|token| token.try_into().ok()) {
            head.headers.insert(&target::TOKEN, token);
        }
        let target = match target_of(&head.headers)? {
            target if !caller.needs_token || self.is_admitted(head, &target) => target,
            target => Box::pin(self.admit(head, Ok(target), Public::Refused)).await?,
        };
        busy.welcome();
        let lease = match self.last_lease(&target) {
            Some(lease) => lease,
            None => Box::pin(async { self.enter(&target::actor(&target)?).await }).await?,
        };
        if let Server::Pod { key, route } = &lease.pool().upstream
            && only_value(&head.headers, &UID).is_some_and(|uid| uid != &*route.sandbox_uid)
        {
            return Err(Refusal::unavailable(format!("Sandbox {key} has another uid than X-Sandbox-UID")));
        }

        let (port, host) = (target.port, authority(head).and_then(|host| HeaderValue::try_from(host).ok()));
        head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
        head.headers.remove(HOST);
        head.headers.remove(AUTHORIZATION);
        let request = outgoing(head)?;
        let headers = &mut request.head.headers;
        // With the Host gone, a server would take any Origin for another site's.
        if headers.contains_key(UPGRADE) {
            headers.remove(ORIGIN);
        }
        headers.insert("x-forwarded-for", caller.address.clone());
        headers.insert("x-forwarded-host", host.unwrap_or(HeaderValue::from_static("")));
        headers.insert("x-forwarded-proto", caller.scheme.clone());
        request.send(body, lease, port, &self.worker.thread, busy).await
    }
}

/// The address that a client may give is checked as upstream does, and then not used.
pub fn target_of(headers: &HeaderMap) -> Result<Target<'_>, Refusal> {
    let bad = |why: String| Refusal::new(StatusCode::BAD_REQUEST, why);
    let label = |header: &HeaderName, default| {
        let text = only_value(headers, header).unwrap_or(default);
        Label::check(text).map(|()| text.into()).map_err(|error| bad(format!("{header}: {error}")))
    };
    let (name, atespace) = (label(&ID, "")?, label(&NAMESPACE, DEFAULT_NAMESPACE)?);
    let port = only_value(headers, &PORT).map_or(Some(DEFAULT_PORT), parse_port);
    let port = port.ok_or_else(|| bad(format!("{PORT} must be one number from 1 to 65535")))?;
    if only_value(headers, &POD_IP).is_some_and(|address| !address.parse().is_ok_and(could_be_a_pods)) {
        return Err(bad(format!("{POD_IP} is no address that a Pod could have")));
    }
    Ok(Target { atespace, name, port })
}

fn could_be_a_pods(address: IpAddr) -> bool {
    let address = address.to_canonical();
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !(is_link_local || address.is_loopback() || address.is_multicast() || address.is_unspecified())
}

fn refuse(refusal: &Refusal, protocol: Protocol) -> Response<Reply<Server>> {
    let (status, code) = match refusal.status {
        status @ StatusCode::UNAUTHORIZED => (status, Code::Unauthenticated),
        status @ StatusCode::FORBIDDEN => (status, Code::PermissionDenied),
        // The SDK would read a 404 as the Pod's word that a file is not there.
        status if status.is_server_error() || status == StatusCode::NOT_FOUND => {
            (StatusCode::BAD_GATEWAY, Code::Unavailable)
        }
        status => (status, Code::InvalidArgument),
    };
    if protocol == Protocol::Http2 {
        return Status::new(code, &*refusal.reason).into_http::<()>().map(|()| Reply::empty());
    }
    let mut response = in_json(status, &json!({"detail": refusal.reason}));
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

fn in_json(status: StatusCode, body: &Value) -> Response<Reply<Server>> {
    let mut response = Response::new(Reply::Own(Bytes::from(body.to_string()).into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
