//! The requests of one connection. Each is decided on its authority and sent only on a link to that very
//! name, in framing that the gateway writes, so a credential cannot be led anywhere else.

use std::cell::RefCell;
use std::fmt::Write;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use hibernal_api::cached::{Valid, Validity};
use hibernal_api::egress::Protocol;
use hibernal_proxy::headers::{authority, lists, only_value};
use hibernal_proxy::{Busy, Outgoing, Pool, Refusal, Reply, Upload};
use http::header::{HOST, UPGRADE};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::audit::quoted;
use crate::exit::{State, forbidden};
use crate::gateway::Worker;
use crate::origins::{Origin, Origins};
use crate::policy::{Rule, host_name};

type Answer = Response<Reply<Origins>>;

pub struct Session {
    worker: Rc<Worker>,
    exit: Arc<State>,
    /// The one that the actor connected to, whatever its requests say.
    port: u16,
    /// The name in its ClientHello, if it is TLS.
    server_name: Option<String>,
    last: RefCell<Option<Rc<Decision>>>,
    last_pool: RefCell<Weak<Pool<Origins>>>,
}

/// Kept, as most connections ask for one host again and again.
struct Decision {
    authority: String,
    host: Rc<str>,
    rule: Arc<Rule>,
    validity: Validity,
    /// One for each of the rule's injections.
    values: RefCell<Vec<Option<Valid<HeaderValue>>>>,
}

/// Written when it is dropped, so that a request which its client gives up on is logged too.
struct AuditLine<'a>(&'a State, String);

impl Drop for AuditLine<'_> {
    fn drop(&mut self) {
        if !self.1.is_empty() {
            self.0.audit.add(std::mem::take(&mut self.1));
        }
    }
}

impl Session {
    pub fn new(worker: Rc<Worker>, exit: Arc<State>, port: u16, server_name: Option<String>) -> Rc<Self> {
        Rc::new(Self {
            worker,
            exit,
            port,
            server_name,
            last: RefCell::default(),
            last_pool: RefCell::default(),
        })
    }

    pub async fn serve(self: Rc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        self.worker.thread.serve(stream, None, |busy, request| self.clone().answer(busy, request)).await;
    }

    async fn answer(self: Rc<Self>, busy: Busy, request: Request<Incoming>) -> Answer {
        const ALLOW: &str = "allow ";
        let (mut head, body) = request.into_parts();
        let body = Upload::new(body, head.version);
        let mut line = AuditLine(&self.exit, String::with_capacity(128));
        let kind = self.protocol().field();
        let _ = write!(line.1, "{ALLOW}{kind} {}:{} ", quoted(host_of(&head)), self.port);
        let destination = line.1.len();
        let _ = write!(line.1, "{} {}", quoted(head.method.as_str()), quoted(head.uri.path()));

        self.forward(busy, &mut head, body, &mut line.1).await.unwrap_or_else(|refusal| {
            let line = std::mem::take(&mut line.1);
            self.exit.audit.deny(&line[ALLOW.len()..], &refusal);
            let host = line[ALLOW.len() + kind.len()..destination].trim();
            Refusal::new(
                refusal.status,
                format!("hibernal: the request to {host} was refused: {}", refusal.reason),
            )
            .reply()
        })
    }

    async fn forward(
        &self,
        busy: Busy,
        head: &mut Parts,
        body: Upload,
        line: &mut String,
    ) -> Result<Answer, Refusal> {
        if head.method == Method::CONNECT {
            return Err(forbidden(
                "CONNECT is never allowed; unset any proxy, and connect to the host itself",
            ));
        }
        let authority =
            authority(head).filter(|_| only_value(&head.headers, &HOST) != Some("")).unwrap_or_default();
        let last =
            self.last.borrow().clone().filter(|last| last.authority == authority && last.validity.holds());
        let decision = match last {
            Some(last) => last,
            // Boxed to keep small the future that every request copies.
            None => Box::pin(self.decide(authority)).await?,
        };
        check_kind(head, &decision.rule)?;

        let stopping = || Refusal::unavailable("the actor is stopping");
        let lease = match self.last_pool.borrow().upgrade().and_then(Pool::admit) {
            Some(lease) => lease,
            None => self
                .worker
                .pools
                .lease(self.exit.gate.admit().ok_or_else(stopping)?, || Origins(self.exit.clone())),
        };
        self.last_pool.replace(Rc::downgrade(lease.pool()));
        let request = Outgoing::new(head, |_| false)?;
        self.inject(&decision, &mut request.head.headers, line).await?;
        // Its credential may have been long in coming.
        if !self.exit.gate.is_open() {
            return Err(stopping());
        }
        let origin = Origin {
            host: decision.host.clone(),
            port: self.port,
            is_secure: self.server_name.is_some(),
            as_actor: decision.rule.client_certificate,
        };
        request.send(body, lease, origin, &self.worker.thread, busy).await
    }

    async fn decide(&self, authority: &str) -> Result<Rc<Decision>, Refusal> {
        let parsed = authority.parse::<Authority>().ok().filter(|_| !authority.contains('@'));
        let malformed = || Refusal::new(StatusCode::BAD_REQUEST, "it must name one host, with no user");
        let host = host_name(parsed.ok_or_else(malformed)?.host())?;
        if let Some(other) = self.server_name.as_ref().filter(|name| **name != host) {
            return Err(forbidden(format!("its connection is to {other}")));
        }
        let (policy, validity) = self.exit.policy().await?;
        let rule = policy.decide(&host, self.port, &[self.protocol()])?;
        let values = RefCell::new(vec![None; rule.injections.len()]);
        let decision =
            Rc::new(Decision { authority: authority.into(), host: host.into(), rule, validity, values });
        self.last.replace(Some(decision.clone()));
        Ok(decision)
    }

    async fn inject(
        &self,
        decision: &Decision,
        headers: &mut HeaderMap,
        line: &mut String,
    ) -> Result<(), Refusal> {
        for (place, injection) in decision.rule.injections.iter().enumerate() {
            if !headers.contains_key(&injection.header) {
                continue;
            }
            if decision.values.borrow()[place].as_ref().is_none_or(|(_, validity)| !validity.holds()) {
                let value = Box::pin(self.exit.credential(injection)).await?;
                decision.values.borrow_mut()[place] = Some(value);
            }
            if let Some((value, _)) = &decision.values.borrow()[place] {
                headers.insert(injection.header.clone(), value.clone());
                line.extend([" injected=", injection.header.as_str()]);
            }
        }
        Ok(())
    }

    fn protocol(&self) -> Protocol {
        if self.server_name.is_some() { Protocol::Https } else { Protocol::Http }
    }
}

fn host_of(head: &Parts) -> &str {
    let authority = authority(head).unwrap_or_default();
    authority.rsplit_once(':').map_or(authority, |(host, _)| host)
}

fn check_kind(head: &Parts, rule: &Rule) -> Result<(), Refusal> {
    let upgrade = only_value(&head.headers, &UPGRADE).filter(|_| !lists(&head.headers, UPGRADE, "h2c"));
    let is_echo = ["TRACE", "TRACK"].iter().any(|method| head.method.as_str().eq_ignore_ascii_case(method));
    match upgrade {
        Some(upgrade) if !upgrade.eq_ignore_ascii_case("websocket") => {
            Err(forbidden("only WebSocket can be upgraded to"))
        }
        Some(_) if !rule.allow_websocket => Err(forbidden("its rule does not have allow_websocket")),
        _ if is_echo && !rule.injections.is_empty() => {
            Err(forbidden("this method would send a credential back"))
        }
        _ => Ok(()),
    }
}
