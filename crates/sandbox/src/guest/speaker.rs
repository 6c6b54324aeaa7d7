//! Writing to a guest. One task does it all, so that a caller who gives up never leaves half a frame.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use hibernal_guest::Request;
use hibernal_guest::frame::{self, Header, Kind, TRAILER};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

/// Of those that callers fill. It bounds what a guest that has stopped reading can cost.
const MOST_QUEUED_FRAMES: usize = 16;
/// More than all its calls can have due.
const MOST_QUEUED_CREDITS: usize = 8 * frame::MOST_CALLS;

#[derive(Clone)]
pub struct Speaker {
    queue: mpsc::UnboundedSender<Queued>,
    room: Arc<Semaphore>,
    credit_room: Arc<Semaphore>,
}

enum Queued {
    Line(String, Frames),
    Frame(Frame),
}

/// What becomes of frames after a line.
#[derive(PartialEq, Eq)]
enum Frames {
    Go,
    Wait,
    /// Those that waited are of calls that are over.
    StartAnew,
}

struct Frame {
    header: Header,
    payload: Bytes,
    _room: Option<OwnedSemaphorePermit>,
}

impl Speaker {
    pub fn new(fifo: pipe::Sender) -> (Self, impl Future<Output = ()>) {
        let (queue, queued) = mpsc::unbounded_channel();
        let [room, credit_room] = [MOST_QUEUED_FRAMES, MOST_QUEUED_CREDITS].map(Semaphore::new).map(Arc::new);
        (Self { queue, room, credit_room }, speak(fifo, queued))
    }

    pub fn request(&self, request: &Request) {
        let frames = match request {
            Request::Start(_) | Request::Report => Frames::Go,
            Request::Hush { .. } => Frames::Wait,
            Request::Greet { .. } => Frames::StartAnew,
        };
        let line = serde_json::to_string(request).expect("a request has only strings for keys") + "\n";
        let _ = self.queue.send(Queued::Line(line, frames));
    }

    pub fn pad(&self) {
        let _ = self.queue.send(Queued::Line(frame::padding(), Frames::Go));
    }

    pub async fn room(&self) -> Option<OwnedSemaphorePermit> {
        self.room.clone().acquire_owned().await.ok()
    }

    /// Says whether there was room, which there is not for a guest that sends without reading.
    pub fn credit(&self, call: u32, credit: [u8; 4]) -> bool {
        let room = self.credit_room.clone().try_acquire_owned();
        room.map(|room| self.frame(Kind::Credit, call, Bytes::from_owner(credit), Some(room))).is_ok()
    }

    pub fn frame(&self, kind: Kind, call: u32, payload: Bytes, room: Option<OwnedSemaphorePermit>) {
        let header = Header { kind, call, length: payload.len() };
        let _ = self.queue.send(Queued::Frame(Frame { header, payload, _room: room }));
    }
}

/// We hold the FIFO open both ways, so a write never fails.
async fn speak(mut fifo: pipe::Sender, mut queue: mpsc::UnboundedReceiver<Queued>) {
    let (mut frames, mut is_hushed) = (VecDeque::new(), false);
    while let Some(queued) = queue.recv().await {
        match queued {
            Queued::Frame(frame) => frames.push_back(frame),
            Queued::Line(line, then) => {
                let _ = fifo.write_all(line.as_bytes()).await;
                frames.retain(|_| then != Frames::StartAnew);
                is_hushed = then == Frames::Wait;
            }
        }
        while let Some(frame) = frames.pop_front_if(|_| !is_hushed) {
            let header = frame.header.encode();
            let _ =
                fifo.write_all_buf(&mut (&header[..]).chain(&frame.payload[..]).chain(&[TRAILER][..])).await;
        }
    }
}
