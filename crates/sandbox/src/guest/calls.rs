//! The calls that are open to one guest.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use hibernal_guest::frame::{self, Header, Kind, LARGEST_DATA, LARGEST_PAYLOAD, MOST_CALLS, Taken, WINDOW};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use super::speaker::Speaker;

const LONGEST_MESSAGE: usize = 1024;

#[derive(Debug)]
pub enum CallFailure {
    /// A gRPC code and its text, both of the guest's choosing.
    Told(u8, String),
    TooMany(usize),
    TooLarge(usize),
    GuestIsOld,
    HungUp,
}

pub(crate) struct Calls {
    speaker: Speaker,
    /// The last number given, and those in use.
    open: Mutex<(u32, HashMap<u32, Line>)>,
}

struct Line {
    heard: mpsc::UnboundedSender<(Kind, Bytes)>,
    /// The cost of the replies that have not been credited.
    ahead: usize,
    credit: Arc<Semaphore>,
}

impl Drop for Line {
    fn drop(&mut self) {
        self.credit.close();
    }
}

/// The way to send a call the rest of its request's data.
pub struct CallInput {
    speaker: Speaker,
    number: u32,
    credit: Arc<Semaphore>,
}

/// Dropping it cancels the call.
pub struct Replies {
    calls: Arc<Calls>,
    number: u32,
    heard: mpsc::UnboundedReceiver<(Kind, Bytes)>,
    taken: Taken,
}

impl Calls {
    pub(super) fn new(speaker: Speaker) -> Arc<Self> {
        Arc::new(Self { speaker, open: Mutex::default() })
    }

    pub(crate) async fn open(
        self: &Arc<Self>,
        method: &str,
        request: &[u8],
    ) -> Result<(CallInput, Replies), CallFailure> {
        let opening = [method.as_bytes(), &[0], request].concat();
        if opening.len() > LARGEST_DATA {
            return Err(CallFailure::TooLarge(LARGEST_DATA));
        }
        let room = self.speaker.room().await;
        let (last, lines) = &mut *self.open.lock();
        if lines.len() >= MOST_CALLS {
            return Err(CallFailure::TooMany(MOST_CALLS));
        }
        *last = last.wrapping_add(1);
        let (number, credit, (tell, heard)) =
            (*last, Arc::new(Semaphore::new(WINDOW)), mpsc::unbounded_channel());
        lines.insert(number, Line { heard: tell, ahead: 0, credit: credit.clone() });
        self.speaker.frame(Kind::Open, number, opening.into(), room);
        let replies = Replies { calls: self.clone(), number, heard, taken: Taken::default() };
        Ok((CallInput { speaker: self.speaker.clone(), number, credit }, replies))
    }

    /// Each call gets the replies that have come, and then fails. The guest is not told.
    pub(crate) fn hang_up(&self) {
        self.open.lock().1.clear();
    }

    /// Says whether a call was waiting for the frame.
    pub(super) fn hear(&self, header: Header, payload: Bytes) -> bool {
        let lines = &mut self.open.lock().1;
        let Some(line) = lines.get_mut(&header.call) else { return false };
        if header.kind == Kind::Credit {
            let granted = frame::credit(&payload).min(WINDOW.saturating_sub(line.credit.available_permits()));
            line.credit.add_permits(granted);
            return granted > 0;
        }
        line.ahead += frame::cost(payload.len());
        let _ = line.heard.send((header.kind, payload));
        if header.kind != Kind::Data || line.ahead > WINDOW + LARGEST_PAYLOAD {
            lines.remove(&header.call);
        }
        true
    }
}

impl CallInput {
    /// Says whether the call is still open.
    pub async fn send(&self, mut data: Bytes) -> bool {
        while !data.is_empty() {
            let piece = data.split_to(data.len().min(LARGEST_PAYLOAD));
            let Ok(credit) = self.credit.acquire_many(frame::cost(piece.len()) as u32).await else {
                return false;
            };
            credit.forget();
            self.speaker.frame(Kind::Data, self.number, piece, self.speaker.room().await);
        }
        true
    }

    pub fn finish(self, is_whole: bool) {
        self.speaker.frame(Kind::End, self.number, vec![is_whole.into()].into(), None);
    }
}

impl Replies {
    /// `None` at the end of a call that has succeeded.
    pub async fn next(&mut self) -> Result<Option<Bytes>, CallFailure> {
        match self.heard.recv().await.ok_or(CallFailure::HungUp)? {
            (Kind::Data, reply) => {
                if let Some(credit) = self.taken.add(reply.len())
                    && let Some(line) = self.calls.open.lock().1.get_mut(&self.number)
                    && self.calls.speaker.credit(self.number, credit)
                {
                    line.ahead -= frame::credit(&credit);
                }
                Ok(Some(reply))
            }
            (_, end) => match end.split_first().ok_or(CallFailure::HungUp)? {
                (0, _) => Ok(None),
                (code, text) => {
                    let text = String::from_utf8_lossy(&text[..text.len().min(LONGEST_MESSAGE)]);
                    Err(CallFailure::Told(*code, text.replace(char::is_control, " ")))
                }
            },
        }
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        if self.calls.open.lock().1.remove(&self.number).is_some() {
            self.calls.speaker.frame(Kind::Cancel, self.number, Bytes::new(), None);
        }
    }
}
