//! The servers that one actor's requests go to. A link is verified for one name and serves only that.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hibernal_proxy::{Protocol, Refusal, Stream, Upstream, read_ahead};
use rustls::pki_types::ServerName;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::exit::State;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Origins(pub Arc<State>);

#[derive(PartialEq)]
pub struct Origin {
    pub host: Rc<str>,
    pub port: u16,
    pub is_secure: bool,
    /// The link has shown the actor's certificate.
    pub as_actor: bool,
}

impl Upstream for Origins {
    type Service = Origin;

    const MOST_IDLE: usize = 128;

    /// A new link costs several round trips to a far server.
    fn sweep_period(&self) -> Duration {
        Duration::from_secs(15)
    }

    async fn dial(&self, origin: &Origin, protocol: Protocol) -> Result<Stream, Refusal> {
        let socket = self.0.connect(&self.0.resolve(&origin.host).await?, origin.port).await?;
        if !origin.is_secure {
            return Ok(Stream::Plain(socket));
        }
        let connector = TlsConnector::from(self.0.client_config(protocol, origin.as_actor).await?);
        let handshake = async {
            let name = ServerName::try_from(origin.host.to_string()).map_err(std::io::Error::other)?;
            timeout(HANDSHAKE_TIMEOUT, connector.connect(name, read_ahead(socket))).await?
        };
        let stream =
            handshake.await.map_err(|error| Refusal::unavailable(format!("TLS with it failed: {error}")))?;
        Ok(Stream::Tls(Box::new(stream)))
    }

    fn name(&self, _: &Origin) -> String {
        "it".into()
    }
}
