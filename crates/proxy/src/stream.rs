//! A connection to a server, with or without TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio_rustls::client::TlsStream;

use crate::Socket;

const READ_AHEAD_SIZE: usize = 64 << 10;
/// After this much at once, more records are likely to be waiting.
const LARGE_READ_SIZE: usize = 4 << 10;

pub enum Stream {
    Plain(Socket),
    Tls(Box<TlsStream<BufReader<Socket>>>),
}

/// For under rustls, which would make a system call for each part of each record.
pub fn read_ahead(socket: Socket) -> BufReader<Socket> {
    BufReader::with_capacity(READ_AHEAD_SIZE, socket)
}

impl Stream {
    /// Whether the server has neither closed it nor sent anything. Usually this takes no system call.
    pub(crate) fn is_quiet(&mut self) -> bool {
        match self {
            Self::Plain(socket) => {
                socket.0.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            }
            Self::Tls(tls) => {
                let cx = &mut Context::from_waker(Waker::noop());
                Pin::new(tls).poll_read(cx, &mut ReadBuf::new(&mut [0])).is_pending()
            }
        }
    }

    fn writer(&mut self) -> Pin<&mut (dyn AsyncWrite + Unpin)> {
        Pin::new(match self {
            Self::Plain(socket) => socket,
            Self::Tls(tls) => tls,
        })
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let tls = match self.get_mut() {
            Self::Plain(socket) => return Pin::new(socket).poll_read(cx, buffer),
            Self::Tls(tls) => tls,
        };
        let start = buffer.filled().len();
        loop {
            let before = buffer.filled().len();
            match Pin::new(&mut *tls).poll_read(cx, buffer) {
                Poll::Ready(Ok(())) if buffer.filled().len() - before >= LARGE_READ_SIZE => {}
                // Many servers close with no alert. HTTP's own framing tells if a reply was cut short.
                Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => break,
                Poll::Pending if before > start => break,
                other => return other,
            }
            if buffer.remaining() == 0 {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.writer().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writer().poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_shutdown(cx)
    }
}
