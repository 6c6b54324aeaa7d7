//! Where a request is sent: to a port of an actor or a Pod, or to the relay of the node that has the actor.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hibernal_api::entrance::{Entrance, PodRoute};
use hibernal_api::names::ActorKey;
use hibernal_proxy::{Protocol, Refusal, Socket, Stream, Upstream};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use crate::nodes::Node;

/// A Pod with no probe is ready before its server listens.
const POD_PATIENCE: Duration = Duration::from_millis(1400);
const POD_RETRY: Duration = Duration::from_millis(25);

#[derive(Clone)]
pub enum Server {
    Actor { key: ActorKey, entrance: Entrance },
    Node(Arc<Node>),
    Pod { key: ActorKey, route: PodRoute },
}

impl Server {
    /// `None` for a node, which has many.
    pub fn key(&self) -> Option<&ActorKey> {
        match self {
            Self::Actor { key, .. } | Self::Pod { key, .. } => Some(key),
            Self::Node(_) => None,
        }
    }
}

impl Upstream for Server {
    /// The actor's port. A node has one service, so its links are shared among its actors.
    type Service = u16;

    const MOST_IDLE: usize = 1024;

    fn sweep_period(&self) -> Duration {
        match self {
            // Twice this is under the 5 s after which Node.js and uvicorn close an idle connection.
            Self::Actor { .. } | Self::Pod { .. } => Duration::from_secs(2),
            // A relay waits two minutes.
            Self::Node(_) => Duration::from_secs(30),
        }
    }

    async fn dial(&self, port: &u16, _: Protocol) -> Result<Stream, Refusal> {
        let refusal = |why| Refusal::unavailable(format!("cannot connect to {}: {why}", self.name(port)));
        let connected = match self {
            Self::Actor { entrance, .. } => entrance.connect(*port).await,
            Self::Pod { route, .. } => connect_patiently(&route.entrance, *port).await,
            Self::Node(node) => return node.dial().await.map_err(|error| refusal(error.kind().to_string())),
        };
        let hint = |error| refusal(format!("{error}; its app must listen on 0.0.0.0:{port}"));
        Ok(Stream::Plain(Socket::new(connected.map_err(hint)?)))
    }

    fn name(&self, port: &u16) -> String {
        match self {
            Self::Actor { key, .. } => format!("port {port} of actor {key}"),
            Self::Node(_) => "the actor's node".into(),
            Self::Pod { key, .. } => format!("port {port} of Sandbox {key}"),
        }
    }

    fn why_closed(&self) -> &'static str {
        match self {
            Self::Actor { .. } => "the actor was stopped before that",
            Self::Node(_) => "it has stopped, or cannot be reached",
            Self::Pod { .. } => "its Pod has gone",
        }
    }
}

async fn connect_patiently(entrance: &Entrance, port: u16) -> io::Result<TcpStream> {
    let deadline = Instant::now() + POD_PATIENCE;
    loop {
        match entrance.connect(port).await {
            Err(_) if Instant::now() < deadline => sleep(POD_RETRY).await,
            connected => return connected,
        }
    }
}
