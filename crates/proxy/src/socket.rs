//! A TCP stream that sends a small message with `send`. hyper hands over a head and a body as separate
//! slices, and `writev` reaches the socket only through the kernel's file layer, which costs more than
//! joining them.

use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use hibernal_api::gate::Gate;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

const MAX_JOINED_SIZE: usize = 1024;

pub struct Socket(pub TcpStream, Option<(Arc<Gate>, OwnedSemaphorePermit)>);

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        Self(stream, None)
    }

    /// If it is dropped after a cut it is reset, so that its peer cannot take a part for the whole.
    /// It holds `slot` for as long as it is open, whatever it is upgraded to.
    pub fn behind(stream: TcpStream, gate: Arc<Gate>, slot: OwnedSemaphorePermit) -> Self {
        Self(stream, Some((gate, slot)))
    }

    /// For another thread's runtime to take up.
    pub fn detach(mut self) -> io::Result<impl FnOnce() -> io::Result<Self> + Send> {
        let stream = self.0.as_fd().try_clone_to_owned()?.into();
        let behind = self.1.take();
        Ok(move || Ok(Self(TcpStream::from_std(stream)?, behind)))
    }

    pub fn reset_on_drop(&self) {
        let _ = self.0.set_zero_linger();
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.1.as_ref().is_some_and(|(gate, _)| gate.is_cut()) {
            self.reset_on_drop();
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let [only] = slices {
            return self.poll_write(cx, only);
        }
        if slices.iter().map(|slice| slice.len()).sum::<usize>() > MAX_JOINED_SIZE {
            return Pin::new(&mut self.0).poll_write_vectored(cx, slices);
        }
        let mut joined = [0; MAX_JOINED_SIZE];
        let length = io::Write::write_vectored(&mut &mut joined[..], slices)?;
        self.poll_write(cx, &joined[..length])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
