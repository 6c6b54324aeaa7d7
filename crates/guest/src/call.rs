//! One call, as the thread that serves it sees it.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::Arc;

use crate::frame::{self, Kind, LARGEST_DATA, LARGEST_PAYLOAD, Taken, WINDOW};
use bytes::{Buf, Bytes};
use hibernal_archive::Sink;
use prost::Message;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::failure::{Failure, Result};
use crate::proto::Chunk;
use crate::sync::{Bell, Monitor};

const LONGEST_FAILURE: usize = 1024;
/// Even the largest would leave room in the window for the next.
const MOST_UNSENT: usize = 3;

/// Takes frames to the caller.
type Outlet = Box<dyn Fn(&[(Kind, &[u8])]) -> io::Result<()> + Send + Sync>;

pub struct Call {
    outlet: Outlet,
    state: Monitor<State>,
}

#[derive(Default)]
struct State {
    input: VecDeque<Bytes>,
    /// Set at the end of the input: whether it was marked as whole.
    is_whole: Option<bool>,
    taken: Taken,
    /// The cost of what has been sent and not yet taken.
    ahead: usize,
    /// Replies that go with the next frame.
    unsent: Vec<Vec<u8>>,
    is_cancelled: bool,
    on_cancel: Option<Box<dyn FnOnce() + Send>>,
}

impl Call {
    pub fn new(outlet: impl Fn(&[(Kind, &[u8])]) -> io::Result<()> + Send + Sync + 'static) -> Self {
        Self { outlet: Box::new(outlet), state: Monitor::default() }
    }

    /// For a method that neither takes nor sends any data.
    pub fn unheard() -> Self {
        Self::new(|_| Ok(()))
    }

    pub fn hear(&self, kind: Kind, payload: Vec<u8>) {
        let on_cancel = self.state.change(|state| {
            match kind {
                Kind::Data => state.input.push_back(payload.into()),
                Kind::End => state.is_whole = Some(payload == [1]),
                Kind::Credit => state.ahead = state.ahead.saturating_sub(frame::credit(&payload)),
                Kind::Open | Kind::Cancel => state.is_cancelled = true,
            }
            state.on_cancel.take_if(|_| state.is_cancelled)
        });
        on_cancel.into_iter().for_each(|interrupt| interrupt());
    }

    pub fn cancel(&self) {
        self.hear(Kind::Cancel, Vec::new());
    }

    /// For a thread that waits for something other than this call.
    pub fn on_cancel(&self, interrupt: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        if state.is_cancelled {
            drop(state);
            interrupt();
        } else {
            state.on_cancel = Some(Box::new(interrupt));
        }
    }

    /// A way to wait until a descriptor is ready, which fails once the call is cancelled.
    pub fn waiter<F: AsFd>(&self, file: F, wanted: PollFlags) -> io::Result<impl Fn() -> io::Result<()>> {
        let (bell, ringer) = Bell::new().map(Arc::new).map(|bell| (bell.clone(), bell))?;
        self.on_cancel(move || ringer.ring());
        Ok(move || {
            let mut ready = [PollFd::new(&file, wanted), PollFd::new(&bell, PollFlags::IN)];
            retry_on_intr(|| poll(&mut ready, None))?;
            if ready[1].revents().is_empty() { Ok(()) } else { Err(cancelled()) }
        })
    }

    /// The next of the request's data, or `None` at its end.
    pub fn receive(&self) -> io::Result<Option<Bytes>> {
        let mut state =
            self.state.until(|it| !it.input.is_empty() || it.is_whole.is_some() || it.is_cancelled);
        let Some(data) = state.input.pop_front() else {
            return state.is_whole.map(|_| None).ok_or_else(cancelled);
        };
        let credit = state.taken.add(data.len());
        drop(state);
        credit.map_or(Ok(()), |credit| self.speak(&[(Kind::Credit, &credit)]))?;
        Ok(Some(data))
    }

    pub fn is_whole(&self) -> bool {
        self.state.lock().is_whole == Some(true)
    }

    pub fn send(&self, reply: &impl Message) -> io::Result<()> {
        let payload = self.afford(reply)?;
        self.speak(&[(Kind::Data, &payload)])
    }

    /// For a reply that another follows at once. One write, and one wake of each hop, then serves several.
    pub fn send_soon(&self, reply: &impl Message) -> io::Result<()> {
        let payload = self.afford(reply)?;
        let mut state = self.state.lock();
        state.unsent.push(payload);
        let is_enough = state.unsent.len() >= MOST_UNSENT;
        drop(state);
        if is_enough { self.speak(&[]) } else { Ok(()) }
    }

    pub fn finish(&self, outcome: Result<Option<Vec<u8>>>) {
        // A failure means that nobody is listening.
        let _ = match outcome {
            Ok(Some(reply)) => self.speak(&[(Kind::Data, &reply), (Kind::End, &[0])]),
            Ok(None) => self.speak(&[(Kind::End, &[0])]),
            Err(Failure { code, message }) => {
                let start = message.ceil_char_boundary(message.len().saturating_sub(LONGEST_FAILURE));
                self.speak(&[(Kind::End, &[&[code as u8], &message.as_bytes()[start..]].concat())])
            }
        };
    }

    /// Encodes a reply, and waits until it may be sent.
    pub fn afford(&self, reply: &impl Message) -> io::Result<Vec<u8>> {
        let payload = reply.encode_to_vec();
        if payload.len() > LARGEST_PAYLOAD {
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, "a reply is over 256 KiB"));
        }
        let cost = frame::cost(payload.len());
        let mut state = self.state.until(|it| it.ahead + cost <= WINDOW || it.is_cancelled);
        state.ahead += cost;
        if state.is_cancelled { Err(cancelled()) } else { Ok(payload) }
    }

    pub fn reader(&self) -> impl Read {
        Input { call: self, rest: Bytes::new() }
    }

    fn speak(&self, frames: &[(Kind, &[u8])]) -> io::Result<()> {
        let unsent = std::mem::take(&mut self.state.lock().unsent);
        let frames: Vec<_> =
            unsent.iter().map(|reply| (Kind::Data, &reply[..])).chain(frames.iter().copied()).collect();
        (self.outlet)(&frames)
    }
}

pub fn cancelled() -> io::Error {
    io::ErrorKind::ConnectionAborted.into()
}

struct Input<'a> {
    call: &'a Call,
    rest: Bytes,
}

impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.rest.is_empty() {
            self.rest = self.call.receive()?.unwrap_or_default();
        }
        (&mut self.rest).reader().read(buffer)
    }
}

impl Sink for &Call {
    const PIECE_BYTES: usize = LARGEST_DATA;

    fn send(&mut self, piece: Vec<u8>) -> io::Result<()> {
        Call::send(self, &Chunk { data: piece.into() })
    }
}
