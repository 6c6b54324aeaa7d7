//! What the ingress, the node and the control plane share: the way into a running actor.

use std::io;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::net::{TcpSocket, TcpStream};

use crate::gate::Gate;
use crate::lease::Tenure;
use crate::names::ActorKey;

/// Long enough to outlast the SYN retries toward an app whose accept queue is full.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Makes a TCP socket in the network of one sandbox, and says which address to connect it to.
///
/// It is called on the threads that serve requests, so it must be quick. A slow client may hold it for
/// long, so it must not keep the sandbox alive.
pub trait Dialer: Send + Sync + 'static {
    fn socket(&self) -> io::Result<(TcpSocket, IpAddr)>;
}

/// In this process's own network.
impl Dialer for IpAddr {
    fn socket(&self) -> io::Result<(TcpSocket, IpAddr)> {
        Ok((if self.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? }, *self))
    }
}

/// Finds the entrance of an actor that has an instance on this node.
///
/// The ingress remembers the answer for as long as that entrance admits requests.
pub trait Directory: Send + Sync + 'static {
    fn entrance(&self, actor: &ActorKey) -> Option<Entrance>;
}

#[async_trait]
pub trait Waker: Send + Sync + 'static {
    /// Waits out any operation under way, a suspend too, then resumes the actor. `Ok` if it is running.
    async fn wake(&self, actor: &ActorKey) -> Result<(), tonic::Status>;
}

/// Finds the Pods of Agent Sandbox's Sandboxes, whose namespaces stand where atespaces would.
#[async_trait]
pub trait PodRouter: Send + Sync + 'static {
    fn route(&self, sandbox: &ActorKey) -> Option<PodRoute>;

    /// Resumes it if it allows that, and waits until its Pod is ready and has a route.
    async fn wake(&self, sandbox: &ActorKey) -> Result<(), tonic::Status>;
}

#[derive(Clone)]
pub struct PodRoute {
    pub sandbox_uid: Arc<str>,
    pub entrance: Entrance,
}

/// The way into one running instance of an actor.
#[derive(Clone)]
pub struct Entrance {
    gate: Arc<Gate>,
    dialer: Arc<dyn Dialer>,
}

impl Entrance {
    /// A closed entrance.
    pub fn new(dialer: impl Dialer) -> Self {
        Self::under(None, dialer)
    }

    /// See [`Gate::under`].
    pub fn under(tenure: Option<Arc<Tenure>>, dialer: impl Dialer) -> Self {
        Self { gate: Arc::new(Gate::under(tenure)), dialer: Arc::new(dialer) }
    }

    /// Connects to a port of the instance, whether or not the entrance is open.
    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let connecting = async {
            let (socket, address) = self.dialer.socket()?;
            tokio::time::timeout(CONNECT_TIMEOUT, socket.connect((address, port).into())).await?
        };
        let gone = || io::Error::new(io::ErrorKind::ConnectionAborted, "the sandbox is gone");
        let stream = self.unless_cut(connecting).await.ok_or_else(gone)??;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

impl Deref for Entrance {
    type Target = Arc<Gate>;

    fn deref(&self) -> &Arc<Gate> {
        &self.gate
    }
}
