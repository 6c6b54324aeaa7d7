//! An actor's ports, as the servers behind its entrance.

use std::time::Duration;

use hibernal_api::entrance::Entrance;
use hibernal_api::names::ActorKey;
use hibernal_proxy::{Protocol, Refusal, Socket, Stream, Upstream};

pub struct Actor {
    pub key: ActorKey,
    pub entrance: Entrance,
}

impl Upstream for Actor {
    type Service = u16;

    /// Twice this is under the 5 s after which Node.js and uvicorn close an idle connection.
    const SWEEP_PERIOD: Duration = Duration::from_secs(2);
    const MOST_IDLE: usize = 1024;

    async fn dial(&self, port: &u16, _: Protocol) -> Result<Stream, Refusal> {
        let stream = self.entrance.connect(*port).await.map_err(|error| {
            let name = self.name(port);
            Refusal::unavailable(format!(
                "cannot connect to {name}: {error}; its app must listen on 0.0.0.0:{port}"
            ))
        })?;
        Ok(Stream::Plain(Socket::new(stream)))
    }

    fn name(&self, port: &u16) -> String {
        format!("port {port} of actor {}", self.key)
    }
}
