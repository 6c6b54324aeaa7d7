//! The socket of one link, shared by the reply's reader and the upload's task.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::stream::Stream;

const READER: usize = 0;
const WRITER: usize = 1;

#[derive(Clone)]
pub struct Wire(Rc<RefCell<Option<Open>>>);

struct Open {
    socket: Stream,
    users: [Waker; 2],
}

impl Wire {
    pub fn new(socket: Stream) -> Self {
        Self(Rc::new(RefCell::new(Some(Open {
            socket,
            users: [Waker::noop().clone(), Waker::noop().clone()],
        }))))
    }

    /// Closes the socket now, however slow the client that it serves, and fails whoever waits on it.
    pub fn close(&self) {
        if let Some(open) = self.0.take() {
            open.users.into_iter().for_each(Waker::wake);
        }
    }

    pub fn is_quiet(&self) -> bool {
        self.0.borrow_mut().as_mut().is_some_and(|open| open.socket.is_quiet())
    }

    fn poll<T>(
        &self,
        user: usize,
        cx: &mut Context<'_>,
        poll: impl FnOnce(Pin<&mut Stream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let mut open = self.0.borrow_mut();
        let open = open.as_mut().ok_or(io::ErrorKind::ConnectionAborted)?;
        let polled = poll(Pin::new(&mut open.socket), cx);
        if polled.is_pending() {
            open.users[user].clone_from(cx.waker());
        }
        polled
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll(READER, cx, |socket, cx| socket.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Wire {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll(WRITER, cx, |socket, cx| socket.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll(WRITER, cx, |socket, cx| socket.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(WRITER, cx, |socket, cx| socket.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(WRITER, cx, |socket, cx| socket.poll_shutdown(cx))
    }
}
