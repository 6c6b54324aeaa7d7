//! What a workload may ask for itself, by HTTP to its gateway's address. The socket says who is asking.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hibernal_api::names::Label;
use hibernal_api::node::{ActorId, Event};
use hibernal_sandbox::Network;
use hibernal_sandbox::network::GATEWAY_ADDRESS;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::Events;
use crate::notebook::Notebook;

const PORT: u16 = 80;
const LONGEST_HOLD_SECONDS: u64 = 24 * 3600;
/// One connection at a time, briefly, with a pause after it: a workload can make little work for the node.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(2);
const HEAD_BYTES: usize = 8 << 10;

pub struct Desk {
    closing: DropGuard,
    task: TaskTracker,
}

impl Desk {
    pub fn open(
        network: &Network,
        actor: ActorId,
        notebook: Arc<Notebook>,
        events: Events,
    ) -> io::Result<Self> {
        let listener = network.enter(|| std::net::TcpListener::bind((GATEWAY_ADDRESS, PORT)))?;
        listener.set_nonblocking(true)?;
        let (closing, task) = (CancellationToken::new(), TaskTracker::new());
        let serving = serve(TcpListener::from_std(listener)?, actor, notebook, events);
        task.spawn(closing.clone().run_until_cancelled_owned(serving));
        task.close();
        Ok(Self { closing: closing.drop_guard(), task })
    }

    /// Returns once the port is free.
    pub async fn close(&self) {
        self.closing.token().cancel();
        self.task.wait().await;
    }
}

async fn serve(listener: TcpListener, actor: ActorId, notebook: Arc<Notebook>, events: Events) {
    loop {
        let wants_suspend = AtomicBool::new(false);
        if let Ok((stream, _)) = listener.accept().await {
            let service = service_fn(|request| {
                let (status, text) = answer(request.method(), request.uri(), &notebook);
                wants_suspend.store(status == StatusCode::ACCEPTED, Ordering::Relaxed);
                let mut response = Response::new(text);
                *response.status_mut() = status;
                std::future::ready(Ok::<_, Infallible>(response))
            });
            let mut http = http1::Builder::new();
            let connection = http
                .keep_alive(false)
                .max_buf_size(HEAD_BYTES)
                .serve_connection(TokioIo::new(stream), service);
            let _ = timeout(CONNECTION_TIMEOUT, connection).await;
        }
        // Only now, so that the reply is in the snapshot.
        if wants_suspend.into_inner() && !notebook.wants_suspend.swap(true, Ordering::Relaxed) {
            let _ = events.send((actor.clone(), Event::AskedToSuspend));
        }
        sleep(PAUSE).await;
    }
}

fn answer(method: &Method, uri: &Uri, notebook: &Notebook) -> (StatusCode, String) {
    let (name, seconds) = match (method, uri.path(), uri.path().strip_prefix("/holds/")) {
        (&Method::POST, "/suspend", _) => return (StatusCode::ACCEPTED, String::new()),
        (&Method::DELETE, _, Some(name)) => (name, Some(0)),
        (&Method::PUT | &Method::POST, _, Some(name)) => {
            (name, uri.query().and_then(|query| query.strip_prefix("seconds=")?.parse().ok()))
        }
        _ => {
            return (
                StatusCode::NOT_FOUND,
                "use POST /suspend, PUT /holds/NAME?seconds=N or DELETE /holds/NAME\n".into(),
            );
        }
    };
    match (name.parse::<Label>(), seconds) {
        (Err(error), _) => (StatusCode::BAD_REQUEST, format!("{error}\n")),
        (Ok(_), Some(seconds @ ..=LONGEST_HOLD_SECONDS)) => {
            match notebook.hold(name, Duration::from_secs(seconds)) {
                Ok(()) => (StatusCode::NO_CONTENT, String::new()),
                Err(refusal) => (StatusCode::TOO_MANY_REQUESTS, format!("{}\n", refusal.message())),
            }
        }
        _ => (StatusCode::BAD_REQUEST, format!("add ?seconds=N, with N from 0 to {LONGEST_HOLD_SECONDS}\n")),
    }
}
