//! One connection to a server.
//!
//! It carries one request at a time, on HTTP/2 too, so a stalled client holds up no other client's
//! stream. Its socket is closed as soon as its gate is cut.

use std::future::pending;
use std::pin::Pin;
use std::sync::Arc;
use std::{io, mem};

use bytes::Bytes;
use hibernal_api::gate::Gate;
use http::{Request, request, response};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Body;
use hyper::client::conn::http2;
use hyper_util::rt::TokioIo;
use tokio::task::spawn_local;
use tokio_util::task::AbortOnDropHandle;

use crate::body::Upload;
use crate::stream::Stream;
use crate::{BUFFER_SIZE, MAX_HEAD_SIZE, STREAM_WINDOW, http1};

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http1,
    Http2,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The caller still has the body.
    #[error("it closed the connection")]
    Unsent,
    #[error("{0}")]
    BadReply(String),
    #[error("the request's body is malformed or incomplete")]
    BadUpload,
    #[error(transparent)]
    Lost(#[from] io::Error),
    /// The cause of a stream's reset is found here, and passed on to the client.
    #[error("{0}")]
    Http2(#[source] hyper::Error),
}

impl Failure {
    pub fn bad_reply(reason: impl ToString) -> Self {
        Self::BadReply(reason.to_string())
    }
}

impl From<hyper::Error> for Failure {
    fn from(error: hyper::Error) -> Self {
        if error.is_parse() {
            Self::bad_reply(error)
        } else if error.is_user() {
            Self::BadUpload
        } else {
            Self::Http2(error)
        }
    }
}

pub enum Link {
    Http1(Box<http1::Client>),
    Http2 { sender: http2::SendRequest<Upload>, body: UnsyncBoxBody<Bytes, Failure>, _driver: Task },
}

impl Link {
    pub async fn new(stream: Stream, protocol: Protocol, gate: &Arc<Gate>) -> io::Result<Self> {
        let tasks = UntilCut(gate.clone());
        if protocol == Protocol::Http1 {
            return Ok(Self::Http1(Box::new(http1::Client::new(stream, tasks))));
        }
        let mut client = http2::Builder::new(tasks.clone());
        client
            .max_header_list_size(MAX_HEAD_SIZE)
            .max_send_buf_size(BUFFER_SIZE)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(STREAM_WINDOW);
        let (sender, connection) = client.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        Ok(Self::Http2 { sender, body: UnsyncBoxBody::default(), _driver: tasks.spawn(connection) })
    }

    /// Whether an idle link is still open.
    pub fn is_ready(&self) -> bool {
        match self {
            Self::Http1(client) => client.is_ready(),
            Self::Http2 { sender, .. } => sender.is_ready(),
        }
    }

    /// Takes `upload`, and returns the reply's head. [`Self::body`] gives the rest.
    pub async fn send(
        &mut self,
        head: &request::Parts,
        upload: &mut Upload,
    ) -> Result<response::Parts, Failure> {
        match self {
            Self::Http1(client) => client.send(head, mem::take(upload)).await,
            Self::Http2 { sender, body, .. } => {
                let request = Request::from_parts(head.clone(), mem::take(upload));
                // Boxed to keep small the future that every request copies.
                let reply = Box::pin(sender.try_send_request(request)).await.map_err(|mut error| {
                    let Some(unsent) = error.take_message() else { return error.into_error().into() };
                    *upload = unsent.into_body();
                    Failure::Unsent
                });
                let (head, incoming) = reply?.into_parts();
                *body = incoming.map_err(Failure::from).boxed_unsync();
                Ok(head)
            }
        }
    }

    pub fn body(&self) -> &dyn Body<Data = Bytes, Error = Failure> {
        match self {
            Self::Http1(client) => &**client,
            Self::Http2 { body, .. } => body,
        }
    }

    pub fn body_mut(&mut self) -> Pin<&mut (dyn Body<Data = Bytes, Error = Failure> + Unpin)> {
        Pin::new(match self {
            Self::Http1(client) => &mut **client,
            Self::Http2 { body, .. } => body,
        })
    }

    /// Ends the exchange, and says whether another may follow.
    pub fn finish(&mut self) -> bool {
        match self {
            Self::Http1(client) => client.finish(),
            Self::Http2 { sender, body, .. } => {
                drop(mem::take(body));
                sender.is_ready()
            }
        }
    }
}

/// Ends with its link: a polite close would wait for ever on a server that has stopped reading.
pub type Task = AbortOnDropHandle<()>;

#[derive(Clone)]
pub struct UntilCut(Arc<Gate>);

impl UntilCut {
    pub fn spawn(&self, work: impl Future + 'static) -> Task {
        let gate = self.0.clone();
        Task::new(spawn_local(async move {
            gate.unless_cut(work).await;
        }))
    }

    pub fn on_cut(&self, act: impl FnOnce() + 'static) -> Task {
        let gate = self.0.clone();
        Task::new(spawn_local(async move {
            gate.unless_cut(pending::<()>()).await;
            act();
        }))
    }
}

impl<F: Future + 'static> hyper::rt::Executor<F> for UntilCut {
    fn execute(&self, work: F) {
        self.spawn(work).detach();
    }
}
