//! Which sandbox a request is for, and whether it may go in. A stranger learns nothing of what exists.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hibernal_api::cached::{BRIEFLY, Cached, Epoch};
use hibernal_api::hosts::parse_port;
use http::StatusCode;
use http::request::Parts;
use tokio::sync::Mutex;
use tokio::task::coop::consume_budget;
use tokio::time::{Instant, sleep_until};
use tonic::{Code, Status};

use crate::sandbox::{DEFAULT_TIMEOUT, Id, Sandbox, missing};
use crate::tokens::{Purpose, Signature};
use crate::wire::{self, Response, header};
use crate::{E2b, envd};
use hibernal_api::client::Result;

const SANDBOX_ID: &str = "e2b-sandbox-id";
const SANDBOX_PORT: &str = "e2b-sandbox-port";
const ENVD_TOKEN: &str = "x-access-token";
const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
pub const MOST_REMEMBERED: usize = 1024;
/// Anyone can ask for a census, by making up a signed URL.
const CENSUS_PAUSE: Duration = Duration::from_millis(250);

pub enum Address {
    Port(Id, u16),
    /// A signed URL, which does not say whose it is.
    Signed,
    Malformed,
}

impl Address {
    /// `None` for a request that is not for a sandbox.
    pub fn of(head: &Parts, domain: &str) -> Option<Self> {
        let by_headers = || {
            let id = Id::parse(header(head, SANDBOX_ID)?);
            let port = header(head, SANDBOX_PORT).map_or(Some(envd::PORT), parse_port);
            Some(id.zip(port).map_or(Self::Malformed, |(id, port)| Self::Port(id, port)))
        };
        Self::by_host(head, domain)
            .or_else(by_headers)
            .or_else(|| Signature::is_on(head).then_some(Self::Signed))
    }

    /// `PORT-ID.DOMAIN`
    fn by_host(head: &Parts, domain: &str) -> Option<Self> {
        let host = head.uri.host().or_else(|| header(head, "host")?.split(':').next())?;
        let (label, under) = host.trim_end_matches('.').split_once('.')?;
        let (port, id) = label.split_once('-').filter(|_| under.eq_ignore_ascii_case(domain))?;
        Some(Self::Port(Id::parse(id)?, parse_port(port)?))
    }
}

pub struct Door {
    /// Ended by each call that pauses or kills a sandbox.
    pub epoch: Epoch,
    running: Cached<Id, Arc<Sandbox>>,
    census: Mutex<Option<Census>>,
}

impl Default for Door {
    fn default() -> Self {
        Self { epoch: Epoch::default(), running: Cached::new(MOST_REMEMBERED), census: Mutex::default() }
    }
}

/// Every sandbox that there was.
struct Census {
    began: Instant,
    ended: Instant,
    ids: Vec<Id>,
}

impl E2b {
    /// The sandbox, which is running, and the port. It takes E2B's headers off the request.
    pub(crate) async fn admit(&self, address: Address, head: &mut Parts) -> Result<(Arc<Sandbox>, u16)> {
        let (id, port) = match address {
            Address::Port(id, port) => (id, self.check(id, port, head).await.map(|()| port)?),
            Address::Signed => (self.signer(&Signature::of(head)?).await?, envd::PORT),
            Address::Malformed => {
                return Err(Status::invalid_argument("E2b-Sandbox-Id or E2b-Sandbox-Port is malformed"));
            }
        };
        // An app may use that name for a token of its own.
        let is_ours = self.tokens.is_valid(id, Purpose::Envd, header(head, ENVD_TOKEN));
        for name in [SANDBOX_ID, SANDBOX_PORT, TRAFFIC_TOKEN].into_iter().chain(is_ours.then_some(ENVD_TOKEN))
        {
            head.headers.remove(name);
        }
        if port != envd::PORT || head.uri.path() != envd::HEALTH {
            return Ok((self.running(id).await?, port));
        }
        // The SDKs ask when a stream breaks, to learn why. So the answer is fresh, and resumes nothing.
        let sandbox = Sandbox::find(&self.api, "", id).await?;
        if takes_traffic(&sandbox) { Ok((sandbox.into(), port)) } else { Err(paused(id)) }
    }

    async fn check(&self, id: Id, port: u16, head: &Parts) -> Result<()> {
        let holds = |purpose, name| self.tokens.is_valid(id, purpose, header(head, name));
        if port != envd::PORT {
            let is_public = async || self.look_up(id).await.is_ok_and(|it| it.options.public_ports);
            if holds(Purpose::Traffic, TRAFFIC_TOKEN) || (self.config.public_ports && is_public().await) {
                return Ok(());
            }
            let hint =
                if self.config.public_ports { "" } else { ", or start the server with `--e2b-public-ports`" };
            Err(Status::permission_denied(format!(
                "send this sandbox's traffic token as E2B-Traffic-Access-Token{hint}"
            )))
        } else if holds(Purpose::Envd, ENVD_TOKEN) {
            Ok(())
        } else if Signature::is_on(head) {
            Signature::of(head)?.is_for(id, &self.tokens).then_some(()).ok_or_else(Signature::wrong)
        } else {
            Err(Status::unauthenticated("X-Access-Token is missing, or is not this sandbox's"))
        }
    }

    /// A paused sandbox is not remembered, so a resume needs to end no epoch.
    async fn look_up(&self, id: Id) -> Result<Arc<Sandbox>> {
        let fetch = async || -> Result<_> {
            let validity = self.door.epoch.validity(BRIEFLY);
            let sandbox = Sandbox::find(&self.api, "", id).await?;
            let validity = validity.not_past(sandbox.deadline().unwrap_or(SystemTime::UNIX_EPOCH));
            Ok((Arc::new(sandbox), validity))
        };
        Ok(self.door.running.get_or(&id, fetch).await?.0)
    }

    async fn running(&self, id: Id) -> Result<Arc<Sandbox>> {
        let sandbox = self.look_up(id).await?;
        if takes_traffic(&sandbox) {
            return Ok(sandbox);
        }
        let lost_memory = sandbox.deadline().is_none() && !sandbox.has_memory();
        if !sandbox.options.auto_resume || lost_memory {
            return Err(paused(id));
        }
        let resumed = sandbox.revise(&self.api, |it| {
            it.run_for_at_least(it.options.timeout.max(DEFAULT_TIMEOUT));
            Ok(())
        });
        resumed.await.map(Arc::new)
    }

    /// Tries every sandbox's token. Requests that wait together share one census.
    async fn signer(&self, signature: &Signature) -> Result<Id> {
        let arrived = Instant::now();
        let mut census = self.door.census.lock().await;
        loop {
            if let Some(Census { began, ended, ids }) = &*census {
                for id in ids {
                    if signature.is_for(*id, &self.tokens) {
                        return Ok(*id);
                    }
                    consume_budget().await;
                }
                if *began >= arrived {
                    return Err(Signature::wrong());
                }
                sleep_until(*ended + CENSUS_PAUSE).await;
            }
            let (began, mut ids) = (Instant::now(), Vec::new());
            Sandbox::for_each(&self.api, "", |sandbox| ids.push(sandbox.id)).await?;
            *census = Some(Census { began, ended: Instant::now(), ids });
        }
    }
}

/// Traffic that came while the deadline was ringing would wake the actor again, for good.
fn takes_traffic(sandbox: &Sandbox) -> bool {
    sandbox.deadline().is_some_and(|deadline| deadline > SystemTime::now())
}

fn paused(id: Id) -> Status {
    Status::not_found(format!("{} running; connect to resume it", missing(id).message()))
}

/// E2B's proxy answers 502 for a sandbox that is not running.
pub fn refuse(status: &Status) -> Response {
    let is_gone = status.code() == Code::NotFound;
    wire::error(if is_gone { StatusCode::BAD_GATEWAY } else { wire::http_status(status) }, status)
}
