//! The bodies that pass through, frame by frame, and what each keeps alive.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::LocalBoxStream;
use http::Version;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Frame, Incoming, SizeHint};

use crate::connection::Busy;
use crate::link::Failure;
use crate::pool::{Lease, Upstream};

/// How long the rest of an unwanted upload is read and thrown away.
const LINGER: Duration = Duration::from_secs(5);

type NextFrame<E> = Poll<Option<Result<Frame<Bytes>, E>>>;

/// A body that is made as it is sent. An error cuts it short in a way that its client can tell.
pub type Pieces = LocalBoxStream<'static, io::Result<Bytes>>;

/// A request's body.
#[derive(Default)]
pub struct Upload {
    rest: Option<Incoming>,
    lingers: bool,
}

impl Upload {
    pub fn new(body: Incoming, version: Version) -> Self {
        Self { rest: Some(body).filter(|body| !body.is_end_stream()), lingers: version < Version::HTTP_2 }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> NextFrame<hyper::Error> {
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(rest).poll_frame(cx));
        if frame.is_none() {
            self.rest = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.rest.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.rest.as_ref().map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}

/// Closing a socket with unread data resets it, and a client that is still sending would never see
/// its answer. HTTP/2 stops the one stream instead.
impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut rest) = self.rest.take().filter(|rest| self.lingers && !rest.is_end_stream()) {
            let discard = async move { while let Some(Ok(_)) = rest.frame().await {} };
            tokio::task::spawn_local(async { tokio::time::timeout(LINGER, discard).await });
        }
    }
}

/// A response's body.
pub enum Reply<U: Upstream> {
    Own(Full<Bytes>),
    Streamed { pieces: Pieces, _busy: Busy },
    Relayed { lease: Lease<U>, _busy: Busy },
}

impl<U: Upstream> Reply<U> {
    pub fn empty() -> Self {
        Self::Own(Full::default())
    }
}

impl<U: Upstream> Body for Reply<U> {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> NextFrame<Failure> {
        match self.get_mut() {
            Self::Own(body) => Pin::new(body).poll_frame(cx).map_err(|never| match never {}),
            Self::Streamed { pieces, .. } => {
                pieces.poll_next_unpin(cx).map_ok(Frame::data).map_err(Failure::Lost)
            }
            Self::Relayed { lease, .. } => {
                lease.link_mut().map_or(Poll::Ready(None), |link| link.body_mut().poll_frame(cx))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Own(body) => body.is_end_stream(),
            Self::Streamed { .. } => false,
            Self::Relayed { lease, .. } => lease.link().is_none_or(|link| link.body().is_end_stream()),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Own(body) => body.size_hint(),
            Self::Streamed { .. } => SizeHint::default(),
            Self::Relayed { lease, .. } => {
                lease.link().map(|link| link.body().size_hint()).unwrap_or_default()
            }
        }
    }
}
