//! Where a request is sent: to an actor's port behind its entrance, or to the relay of the node that has it.

use std::sync::Arc;
use std::time::Duration;

use hibernal_api::entrance::Entrance;
use hibernal_api::names::ActorKey;
use hibernal_proxy::{Protocol, Refusal, Socket, Stream, Upstream};

use crate::nodes::Node;

#[derive(Clone)]
pub enum Server {
    Actor { key: ActorKey, entrance: Entrance },
    Node(Arc<Node>),
}

impl Upstream for Server {
    /// The actor's port. A node has one service, so its links are shared among its actors.
    type Service = u16;

    const MOST_IDLE: usize = 1024;

    fn sweep_period(&self) -> Duration {
        match self {
            // Twice this is under the 5 s after which Node.js and uvicorn close an idle connection.
            Self::Actor { .. } => Duration::from_secs(2),
            // A relay waits two minutes.
            Self::Node(_) => Duration::from_secs(30),
        }
    }

    async fn dial(&self, port: &u16, _: Protocol) -> Result<Stream, Refusal> {
        let refusal = |why| Refusal::unavailable(format!("cannot connect to {}: {why}", self.name(port)));
        match self {
            Self::Actor { entrance, .. } => match entrance.connect(*port).await {
                Ok(stream) => Ok(Stream::Plain(Socket::new(stream))),
                Err(error) => Err(refusal(format!("{error}; its app must listen on 0.0.0.0:{port}"))),
            },
            Self::Node(node) => node.dial().await.map_err(|error| refusal(error.kind().to_string())),
        }
    }

    fn name(&self, port: &u16) -> String {
        match self {
            Self::Actor { key, .. } => format!("port {port} of actor {key}"),
            Self::Node(_) => "the actor's node".into(),
        }
    }

    fn why_closed(&self) -> &'static str {
        match self {
            Self::Actor { .. } => "the actor was stopped before that",
            Self::Node(_) => "it has stopped, or cannot be reached",
        }
    }
}
