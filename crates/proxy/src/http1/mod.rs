//! HTTP/1.1 toward a server, driven by the task that serves the request.
//!
//! hyper's client runs in a task of its own behind three channels, which makes a small request cost more
//! CPU than it does in nginx. Here only an upload gets a task, so that it goes on during the reply.

mod reply;
mod request;
mod wire;

use std::cell::Cell;
use std::future::poll_fn;
use std::io::{self, Cursor};
use std::mem;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use hyper::body::{Body, Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use self::reply::Rest;
use self::wire::Wire;
use crate::BUFFER_SIZE;
use crate::body::Upload;
use crate::link::{Failure, Task, UntilCut};
use crate::stream::Stream;

/// Reads start this small, and double while they are filled.
const FIRST_READ_SIZE: usize = 8 << 10;

pub struct Client {
    wire: Wire,
    tasks: UntilCut,
    _closer: Task,
    encoded_head: Vec<u8>,
    upload: Option<(Task, Rc<Cell<Progress>>)>,
    /// Where the next read goes.
    space: BytesMut,
    read_size: usize,
    unread: Bytes,
    body: Rest,
    keep_alive: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Unfinished,
    Sent,
    Malformed,
}

impl Client {
    pub fn new(stream: Stream, tasks: UntilCut) -> Self {
        let wire = Wire::new(stream);
        let closed = wire.clone();
        Self {
            _closer: tasks.on_cut(move || closed.close()),
            wire,
            tasks,
            encoded_head: Vec::new(),
            upload: None,
            space: BytesMut::new(),
            read_size: FIRST_READ_SIZE,
            unread: Bytes::new(),
            body: Rest::Bytes(0),
            keep_alive: false,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.wire.is_quiet()
    }

    /// Returns the reply's head. Its body is then this client's.
    pub async fn send(
        &mut self,
        head: &http::request::Parts,
        body: Upload,
    ) -> Result<http::response::Parts, Failure> {
        self.keep_alive = false;
        self.encoded_head.clear();
        request::encode_head(head, &body, &mut self.encoded_head);
        if body.is_end_stream() {
            self.wire.write_all(&self.encoded_head).await?;
            self.wire.flush().await?;
        } else {
            self.start_upload(body);
        }
        loop {
            if let Some(reply) = reply::head(&mut self.unread, &head.method)? {
                (self.body, self.keep_alive) = (reply.body, reply.keep_alive);
                return Ok(reply.parts);
            }
            match poll_fn(|cx| self.poll_fill(cx)).await {
                Ok(1..) => {}
                _ if self.progress() == Progress::Malformed => return Err(Failure::BadUpload),
                Ok(0) => return Err(closed_early()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Ends the exchange, and says whether another may follow.
    pub fn finish(&mut self) -> bool {
        let reusable = self.keep_alive
            && self.is_end_stream()
            && self.unread.is_empty()
            && self.progress() == Progress::Sent;
        (self.upload, self.unread) = (None, Bytes::new());
        if mem::replace(&mut self.read_size, FIRST_READ_SIZE) > FIRST_READ_SIZE {
            self.space = BytesMut::new();
        }
        reusable
    }

    /// The stream that follows a 101.
    pub fn upgraded(&mut self) -> impl AsyncRead + AsyncWrite + Unpin + use<> {
        tokio::io::join(Cursor::new(mem::take(&mut self.unread)).chain(self.wire.clone()), self.wire.clone())
    }

    fn start_upload(&mut self, body: Upload) {
        let progress = Rc::new(Cell::new(Progress::Unfinished));
        let (mut wire, head, report) =
            (self.wire.clone(), mem::take(&mut self.encoded_head), progress.clone());
        let task = self.tasks.spawn(async move {
            match request::upload(&mut wire, head, body).await {
                Ok(()) => report.set(Progress::Sent),
                Err(Failure::BadUpload) => {
                    report.set(Progress::Malformed);
                    wire.close();
                }
                // A server that has stopped reading may still have replied.
                Err(_) => {}
            }
        });
        self.upload = Some((task, progress));
    }

    fn progress(&self) -> Progress {
        self.upload.as_ref().map_or(Progress::Sent, |(_, progress)| progress.get())
    }

    /// Adds one read to `unread`, and returns its size.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.space.extend_from_slice(&mem::take(&mut self.unread));
        self.space.reserve(self.read_size);
        let count = ready!(tokio_util::io::poll_read_buf(Pin::new(&mut self.wire), cx, &mut self.space))?;
        if count >= self.read_size {
            self.read_size = BUFFER_SIZE.min(2 * self.read_size);
        }
        self.unread = self.space.split().freeze();
        Poll::Ready(Ok(count))
    }
}

impl Body for Client {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let this = self.get_mut();
        loop {
            let frame = this.body.next_frame(&mut this.unread)?;
            if frame.is_some() || this.is_end_stream() {
                return Poll::Ready(frame.map(Ok));
            }
            match ready!(this.poll_fill(cx))? {
                0 if this.body == Rest::UntilClose => this.body = Rest::Bytes(0),
                0 => return Poll::Ready(Some(Err(closed_early()))),
                _ => {}
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body == Rest::Bytes(0)
    }

    fn size_hint(&self) -> SizeHint {
        match self.body {
            Rest::Bytes(left) => SizeHint::with_exact(left),
            _ => SizeHint::default(),
        }
    }
}

fn closed_early() -> Failure {
    io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection").into()
}
