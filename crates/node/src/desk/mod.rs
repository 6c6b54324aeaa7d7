//! What a workload may ask for itself, by HTTP to its gateway's address. The socket says who is asking.

mod checkpoints;

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hibernal_api::names::Label;
use hibernal_api::node::{ActorId, Event};
use hibernal_sandbox::Network;
use hibernal_sandbox::network::GATEWAY_ADDRESS;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use self::checkpoints::Checkpoints;
use crate::Events;
use crate::notebook::Notebook;

const PORT: u16 = 80;
const LONGEST_HOLD_SECONDS: u64 = 24 * 3600;
/// One connection at a time, briefly, with a pause after it: a workload can make little work for the node.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(2);
const HEAD_BYTES: usize = 8 << 10;
const EVENT_BYTES: usize = 64 << 10;

type Answer = (StatusCode, String);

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
    let checkpoints = Checkpoints::new(&actor, &events);
    loop {
        let wants_suspend = AtomicBool::new(false);
        if let Ok((stream, _)) = listener.accept().await {
            let service = service_fn(async |request: Request<Incoming>| {
                let (status, text) = match (request.method(), request.uri().path()) {
                    (&Method::POST, "/events") => {
                        post(request, &actor, &events).await.unwrap_or_else(|refusal| refusal)
                    }
                    (&Method::POST, "/checkpoint") => checkpoints.take().await,
                    _ => answer(request.method(), request.uri(), &notebook),
                };
                wants_suspend.store(status == StatusCode::ACCEPTED, Ordering::Relaxed);
                let mut response = Response::new(text);
                *response.status_mut() = status;
                Ok::<_, Infallible>(response)
            });
            let mut http = http1::Builder::new();
            // With `half_close`, hanging up does not get round the rest after a checkpoint.
            http.keep_alive(false).half_close(true).max_buf_size(HEAD_BYTES);
            let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
            while timeout(CONNECTION_TIMEOUT, &mut connection).await.is_err() && checkpoints.is_busy() {}
        }
        // Only now, so that the reply is in the snapshot.
        notebook.wants_suspend.fetch_or(wants_suspend.into_inner(), Ordering::Relaxed);
        sleep(PAUSE).await;
    }
}

async fn post(request: Request<Incoming>, actor: &ActorId, events: &Events) -> Result<Answer, Answer> {
    let bad = |why: &str| (StatusCode::BAD_REQUEST, format!("{why}\n"));
    let r#type = match request.uri().query().map(|query| query.strip_prefix("type=")?.parse::<Label>().ok()) {
        Some(None) => return Err(bad("the only parameter is type, of a-z, 0-9 and '-'")),
        r#type => r#type.flatten().map(|it| it.to_string()).unwrap_or_default(),
    };
    let body = Limited::new(request.into_body(), EVENT_BYTES).collect().await;
    let body = body
        .map_err(|_| (StatusCode::PAYLOAD_TOO_LARGE, format!("an event has up to {EVENT_BYTES} bytes\n")))?;
    let data = String::from_utf8(body.to_bytes().into()).map_err(|_| bad("an event must be UTF-8"))?;

    let (tell, stored) = oneshot::channel();
    let event = hibernal_api::hibernal::Event { r#type, data, ..Default::default() };
    let _ = events.send((actor.clone(), Event::Posted(event, tell)));
    let id = stored
        .await
        .map_err(|_| (StatusCode::SERVICE_UNAVAILABLE, "it was not stored; try again\n".into()))?;
    Ok((StatusCode::OK, format!("{id}\n")))
}

fn answer(method: &Method, uri: &Uri, notebook: &Notebook) -> Answer {
    let (name, seconds) = match (method, uri.path(), uri.path().strip_prefix("/holds/")) {
        (&Method::POST, "/suspend", _) => return (StatusCode::ACCEPTED, String::new()),
        (&Method::DELETE, _, Some(name)) => (name, Some(0)),
        (&Method::PUT | &Method::POST, _, Some(name)) => {
            (name, uri.query().and_then(|query| query.strip_prefix("seconds=")?.parse().ok()))
        }
        _ => {
            return (
                StatusCode::NOT_FOUND,
                "use POST /events, /checkpoint or /suspend, PUT /holds/NAME?seconds=N or DELETE /holds/NAME\n".into(),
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
