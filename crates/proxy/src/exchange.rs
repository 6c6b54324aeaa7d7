//! Passing one request on, and its reply back.

use http::request::Parts;
use http::{HeaderName, Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::link::{Link, Protocol};
use crate::{Busy, Lease, Refusal, Reply, Thread, Upload, Upstream, headers};

/// For each direction of an upgraded stream.
const RELAY_BUFFER_SIZE: usize = 32 << 10;

/// A request as its server will get it.
pub struct Outgoing<'a> {
    pub head: &'a mut Parts,
    protocol: Protocol,
    upgrade: Option<OnUpgrade>,
}

impl<'a> Outgoing<'a> {
    /// Drops the headers that were for one connection only, and those that `is_gateways` picks.
    pub fn new(head: &'a mut Parts, is_gateways: impl Fn(&HeaderName) -> bool) -> Result<Self, Refusal> {
        let protocol = headers::protocol(&head.headers);
        let upgrade = headers::wants_upgrade(head).then(|| head.extensions.remove()).flatten();
        headers::rewrite_request(head, protocol, upgrade.is_some(), is_gateways)?;
        Ok(Self { head, protocol, upgrade })
    }

    /// Readies the link that an immediate [`Self::send`] will take, so that a failure to dial costs nothing.
    pub async fn connect<U: Upstream>(&self, lease: &Lease<U>, service: U::Service) -> Result<(), Refusal> {
        lease.connect((service, self.protocol)).await
    }

    pub async fn send<U: Upstream>(
        self,
        body: Upload,
        mut lease: Lease<U>,
        service: U::Service,
        thread: &Thread,
        busy: Busy,
    ) -> Result<Response<Reply<U>>, Refusal> {
        let mut head = lease.send((service, self.protocol), self.head, body).await?;
        headers::rewrite_response(&mut head)?;
        if head.status != StatusCode::SWITCHING_PROTOCOLS {
            return Ok(Response::from_parts(head, Reply::Relayed { lease, _busy: busy }));
        }
        let (Some(client), Some(Link::Http1(server))) = (self.upgrade, lease.link_mut()) else {
            return Err(Refusal::new(StatusCode::BAD_GATEWAY, "the reply switched protocols unasked"));
        };
        let server = server.upgraded();
        thread.load.spawn_local(async move { lease.gate().unless_cut(relay(client, server)).await });
        Ok(Response::from_parts(head, Reply::empty()))
    }
}

async fn relay(client: OnUpgrade, mut server: impl AsyncRead + AsyncWrite + Unpin) {
    if let Ok(client) = client.await {
        let (client, server) = (&mut TokioIo::new(client), &mut server);
        // An error is one side hanging up, which the other learns by being dropped.
        let _ =
            tokio::io::copy_bidirectional_with_sizes(client, server, RELAY_BUFFER_SIZE, RELAY_BUFFER_SIZE)
                .await;
    }
}
