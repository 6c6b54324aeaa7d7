//! Serves HTTP on one client's connection, or inside one CONNECT tunnel, until it ends or falls idle.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::time::Duration;

use hibernal_api::names::ActorKey;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep, sleep_until};

use crate::pool::Pool;
use crate::worker::Worker;
use crate::{BUFFER_SIZE, MAX_HEAD_SIZE, STREAM_WINDOW, proxy};

/// From accepting a connection to its first request with the right token.
pub const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection is closed after a whole period of this length with no request open.
const IDLE_PERIOD: Duration = Duration::from_secs(120);
const MAX_STREAMS: u32 = 1024;
/// Leaves room for other streams while a few uploads are parked or slow.
const CONNECTION_WINDOW: u32 = 16 * STREAM_WINDOW;

/// Where a connection came from, which decides how its requests are routed.
pub enum Origin {
    Listener {
        connect_only: bool,
    },
    /// The CONNECT carried the token and chose the target.
    Tunnel {
        actor: ActorKey,
        port: u16,
    },
}

/// What the requests of one connection share.
pub struct Session {
    pub worker: Rc<Worker>,
    pub origin: Origin,
    pub authenticated: Cell<bool>,
    /// Most connections ask for one actor again and again.
    pub last_pool: RefCell<Weak<Pool>>,
    open_requests: Cell<usize>,
    recently_active: Cell<bool>,
}

impl Session {
    /// Returns when the client has overstayed. This one timer serves the whole connection.
    async fn expired(&self, authenticate_by: Instant) {
        if !self.authenticated.get() {
            sleep_until(authenticate_by).await;
        }
        while self.authenticated.get() {
            sleep(IDLE_PERIOD).await;
            if !self.recently_active.take() && self.open_requests.get() == 0 {
                return;
            }
        }
    }
}

/// Keeps a session from counting as idle.
pub struct Busy(Rc<Session>);

impl Busy {
    fn new(session: &Rc<Session>) -> Self {
        session.open_requests.update(|count| count + 1);
        Self(session.clone())
    }

    pub fn session(&self) -> &Session {
        &self.0
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.open_requests.update(|count| count - 1);
        self.0.recently_active.set(true);
    }
}

#[derive(Clone, Copy)]
pub struct LocalExecutor;

impl<F: Future + 'static> hyper::rt::Executor<F> for LocalExecutor {
    fn execute(&self, future: F) {
        tokio::task::spawn_local(future);
    }
}

pub fn server() -> auto::Builder<LocalExecutor> {
    let mut server = auto::Builder::new(LocalExecutor);
    // hyper's own timeout would set a timer for every request.
    server.http1().header_read_timeout(None).max_buf_size(BUFFER_SIZE);
    server
        .http2()
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD_SIZE)
        .max_send_buf_size(BUFFER_SIZE)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW);
    server
}

pub async fn serve<S>(worker: Rc<Worker>, stream: S, origin: Origin, authenticate_by: Instant)
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let session = Rc::new(Session {
        worker: worker.clone(),
        authenticated: Cell::new(matches!(origin, Origin::Tunnel { .. })),
        origin,
        last_pool: RefCell::default(),
        open_requests: Cell::new(0),
        recently_active: Cell::new(false),
    });
    let service = service_fn(|request| {
        let busy = Busy::new(&session);
        async move { Ok::<_, Infallible>(proxy::answer(busy, request).await) }
    });
    let mut connection = pin!(worker.http.serve_connection_with_upgrades(TokioIo::new(stream), service));

    // A connection's errors are its client's doing, and end only that connection.
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        _ = worker.shared.draining.unless_set(session.expired(authenticate_by)) => {}
    }
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        biased;
        _ = connection => {}
        () = session.expired(authenticate_by) => {}
    }
}
