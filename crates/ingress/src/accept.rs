//! Accepts connections and gives each to the thread that has the fewest.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::Listener;
use crate::connection::{self, AUTHENTICATION_TIMEOUT, Origin};
use crate::socket::Socket;
use crate::worker::{Job, Worker};

const BACKLOG: i32 = 4096;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
/// Finds clients that vanished in the middle of a quiet stream.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(15));

/// One worker, as other threads see it.
#[derive(Clone)]
pub struct Inbox {
    pub sender: mpsc::UnboundedSender<Job>,
    pub load: TaskTracker,
}

/// How one listener treats its connections.
#[derive(Clone)]
struct Policy {
    tls: Option<TlsAcceptor>,
    connect_only: bool,
}

/// Has the first worker accept on every listener.
pub fn start(listeners: Vec<Listener>, inboxes: Vec<Inbox>) -> io::Result<()> {
    for Listener { socket, tls, connect_only } in listeners {
        // Accepted sockets inherit the TCP options, which saves system calls on each.
        let options = SockRef::from(&socket);
        options.set_nonblocking(true)?;
        options.set_tcp_nodelay(true)?;
        options.set_tcp_keepalive(&KEEPALIVE)?;
        options.listen(BACKLOG)?;

        let tls = tls.map(|config| {
            let mut config = Arc::unwrap_or_clone(config);
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            TlsAcceptor::from(Arc::new(config))
        });
        let (policy, all) = (Policy { tls, connect_only }, inboxes.clone());
        let job: Job = Box::new(move |worker| {
            let worker = worker.clone();
            spawn_local(async move {
                let accepting = accept(&worker, socket, policy, all);
                if let Some(Err(error)) = worker.shared.draining.unless_set(accepting).await {
                    tracing::error!("the gateway stopped accepting connections: {error}");
                }
            });
        });
        inboxes[0].sender.send(job).map_err(|_| io::Error::other("the gateway's first thread has ended"))?;
    }
    Ok(())
}

async fn accept(
    worker: &Rc<Worker>,
    socket: std::net::TcpListener,
    policy: Policy,
    inboxes: Vec<Inbox>,
) -> io::Result<()> {
    let socket = TcpListener::from_std(socket)?;
    let mut failing = false;
    loop {
        let stream = match socket.accept().await {
            Ok((stream, _)) => stream,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    tracing::warn!(
                        "the gateway cannot accept connections for now: {error}; check `ulimit -n`"
                    );
                }
                sleep(PAUSE_AFTER_ERROR).await;
                continue;
            }
        };
        failing = false;

        let least_loaded = (0..inboxes.len()).min_by_key(|&index| inboxes[index].load.len()).unwrap_or(0);
        let (policy, counted) = (policy.clone(), inboxes[least_loaded].load.token());
        if least_loaded == 0 {
            spawn_local(serve(worker.clone(), stream, policy, counted));
        } else if let Ok(stream) = stream.into_std() {
            let _ = inboxes[least_loaded].sender.send(Box::new(move |worker| {
                if let Ok(stream) = TcpStream::from_std(stream) {
                    spawn_local(serve(worker.clone(), stream, policy, counted));
                }
            }));
        }
    }
}

async fn serve(
    worker: Rc<Worker>,
    stream: TcpStream,
    policy: Policy,
    _counted: TaskTrackerToken,
) -> io::Result<()> {
    let stream = Socket(stream);
    let deadline = Instant::now() + AUTHENTICATION_TIMEOUT;
    let origin = Origin::Listener { connect_only: policy.connect_only };
    match policy.tls {
        None => connection::serve(worker, stream, origin, deadline).await,
        // Boxed so that plain connections do not carry room for TLS.
        Some(tls) => {
            let stream = Box::pin(timeout_at(deadline, tls.accept(stream))).await??;
            connection::serve(worker, Box::new(stream), origin, deadline).await;
        }
    }
    Ok(())
}
