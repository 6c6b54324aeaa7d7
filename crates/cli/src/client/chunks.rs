//! From bytes to the messages of a request stream, with a bound on how many wait.

use std::io::{self, Write};
use std::mem;

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::ReceiverStream;

/// Small enough to stay in a core's cache, and in the allocator's heap, on both sides.
pub const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS_AHEAD: usize = 8;
/// What arrives in its own time is sent as it comes, up to this much at once.
const RELAY_BYTES: usize = 128 << 10;

/// Runs `write` on a thread of its own, so that reading overlaps sending.
pub fn produce(
    write: impl FnOnce(&mut Chunks) -> Result<()> + Send + 'static,
) -> (ReceiverStream<Vec<u8>>, JoinHandle<Result<()>>) {
    let (sender, receiver) = mpsc::channel(CHUNKS_AHEAD);
    let mut chunks = Chunks { buffer: Vec::with_capacity(CHUNK_BYTES), sender };
    let writing = tokio::task::spawn_blocking(move || {
        let written = write(&mut chunks).and_then(|()| Ok(chunks.flush()?));
        // If the server stopped listening, its reply says why.
        if chunks.sender.is_closed() { Ok(()) } else { written }
    });
    (ReceiverStream::new(receiver), writing)
}

/// Gathers what is written to it into messages.
pub struct Chunks {
    buffer: Vec<u8>,
    sender: mpsc::Sender<Vec<u8>>,
}

impl Chunks {
    /// For a source that makes messages of its own, and writes nothing.
    pub fn send_whole(&self, chunk: Vec<u8>) -> io::Result<()> {
        self.sender.blocking_send(chunk).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    pub fn append(&mut self, mut source: impl io::Read) -> Result<()> {
        io::copy(&mut source, self)?;
        Ok(())
    }
}

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == CHUNK_BYTES {
            self.flush()?;
        }
        let taken = bytes.len().min(CHUNK_BYTES - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        let chunk = mem::replace(&mut self.buffer, Vec::with_capacity(CHUNK_BYTES));
        self.send_whole(chunk)
    }
}

/// A stream of `first`, a message for each read, and one with no data at the end; and what feeds it.
pub fn relay<M>(
    first: M,
    mut reader: impl AsyncRead + Unpin,
    message: impl Fn(Vec<u8>) -> M,
) -> (ReceiverStream<M>, impl Future<Output = io::Result<()>>) {
    let (sender, receiver) = mpsc::channel(1);
    let feeding = async move {
        let (mut next, mut ended) = (first, false);
        let mut buffer = Vec::with_capacity(RELAY_BYTES);
        while sender.send(next).await.is_ok() && !ended {
            buffer.clear();
            ended = reader.read_buf(&mut buffer).await? == 0;
            next = message(buffer.clone());
        }
        Ok(())
    };
    (ReceiverStream::new(receiver), feeding)
}
