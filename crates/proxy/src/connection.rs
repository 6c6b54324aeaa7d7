//! Serves HTTP on one client's connection, or inside one CONNECT tunnel, until it ends or falls idle.

use std::cell::Cell;
use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use hibernal_api::gate::Latch;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{BUFFER_SIZE, MAX_HEAD_SIZE, Reply, STREAM_WINDOW, Thread, Upstream};

/// A connection is closed after a whole period of this length with no request open.
const IDLE_PERIOD: Duration = Duration::from_secs(120);

/// What one HTTP/2 connection may have under way.
#[derive(Clone, Copy)]
pub struct Http2Limits {
    pub streams: u32,
    /// How many of them can have a full window of upload waiting.
    pub windows: u32,
}

#[derive(Default)]
struct Activity {
    is_welcome: Cell<bool>,
    open_requests: Cell<usize>,
    recently_active: Cell<bool>,
}

impl Activity {
    /// Returns when the client has overstayed. This one timer serves the whole connection.
    async fn expired(&self, welcome_by: Instant) {
        if !self.is_welcome.get() {
            sleep_until(welcome_by).await;
        }
        while self.is_welcome.get() {
            sleep(IDLE_PERIOD).await;
            if !self.recently_active.take() && self.open_requests.get() == 0 {
                return;
            }
        }
    }
}

/// Keeps a connection from counting as idle.
pub struct Busy(Rc<Activity>);

impl Busy {
    fn new(activity: &Rc<Activity>) -> Self {
        activity.open_requests.update(|count| count + 1);
        Self(activity.clone())
    }

    /// Lets the connection stay past its deadline.
    pub fn welcome(&self) {
        self.0.is_welcome.set(true);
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

pub fn server(limits: Http2Limits) -> auto::Builder<LocalExecutor> {
    let mut server = auto::Builder::new(LocalExecutor);
    // hyper's own timeout would set a timer for every request.
    server.http1().header_read_timeout(None).max_buf_size(BUFFER_SIZE);
    server
        .http2()
        .max_concurrent_streams(limits.streams)
        .max_header_list_size(MAX_HEAD_SIZE)
        .max_send_buf_size(BUFFER_SIZE)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(limits.windows * STREAM_WINDOW);
    server
}

impl Thread {
    /// With a deadline, the connection is closed then unless a request has been [welcomed](Busy::welcome).
    pub async fn serve<S, U, F>(
        &self,
        stream: S,
        deadline: Option<Instant>,
        answer: impl Fn(Busy, Request<Incoming>) -> F,
    ) where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        U: Upstream,
        F: Future<Output = Response<Reply<U>>> + 'static,
    {
        let activity = Rc::new(Activity { is_welcome: Cell::new(deadline.is_none()), ..Default::default() });
        let deadline = deadline.unwrap_or_else(Instant::now);
        let service = service_fn(|request| answer(Busy::new(&activity), request).map(Ok::<_, Infallible>));
        let mut connection = pin!(self.http.serve_connection_with_upgrades(TokioIo::new(stream), service));
        let never = Latch::default();
        let draining = if self.waits_for_clients { &never } else { &*self.draining };

        // A connection's errors are its client's doing, and end only that connection.
        tokio::select! {
            biased;
            _ = connection.as_mut() => return,
            _ = draining.unless_set(activity.expired(deadline)) => {}
        }
        connection.as_mut().graceful_shutdown();
        tokio::select! {
            biased;
            _ = connection => {}
            () = activity.expired(deadline) => {}
        }
    }
}
