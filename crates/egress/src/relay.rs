//! Passing bytes between two sockets. Small messages are copied, and bulk stays in the kernel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use hibernal_proxy::Socket;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use crate::descriptors;

const COPY_SIZE: usize = 16 << 10;
const PIPE_SIZE: usize = 256 << 10;

pub async fn both_ways(mut one: Socket, mut other: Socket) {
    let ((from_one, to_one), (from_other, to_other)) = (one.0.split(), other.0.split());
    if tokio::try_join!(one_way(from_one, to_other), one_way(from_other, to_one)).is_err() {
        one.reset_on_drop();
        other.reset_on_drop();
    }
}

async fn one_way(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(COPY_SIZE);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        if buffer.len() >= COPY_SIZE
            && let Some(pipe) = spare_pipe()
        {
            drop(buffer);
            through_pipe(from.as_ref(), pipe, to.as_ref()).await?;
            break;
        }
        buffer.clear();
    }
    to.shutdown().await
}

/// Copying is slower, but needs no descriptors.
fn spare_pipe() -> Option<(OwnedFd, OwnedFd)> {
    let pipe = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
    (!descriptors::are_scarce(&pipe.1)).then_some(pipe)
}

async fn through_pipe(
    from: &TcpStream,
    (outlet, inlet): (OwnedFd, OwnedFd),
    to: &TcpStream,
) -> io::Result<()> {
    // A smaller one is only slower.
    let _ = fcntl_setpipe_size(&inlet, PIPE_SIZE);
    let transfer = |from: BorrowedFd<'_>, to: BorrowedFd<'_>, most| {
        Ok(splice(from, None, to, None, most, SpliceFlags::MOVE | SpliceFlags::NONBLOCK)?)
    };
    loop {
        let mut left =
            from.async_io(Interest::READABLE, || transfer(from.as_fd(), inlet.as_fd(), PIPE_SIZE)).await?;
        if left == 0 {
            return Ok(());
        }
        while left > 0 {
            left -= to.async_io(Interest::WRITABLE, || transfer(outlet.as_fd(), to.as_fd(), left)).await?;
        }
    }
}
