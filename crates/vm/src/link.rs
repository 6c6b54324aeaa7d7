//! The one stream between a steward and its init, as frames. Neither side ever waits on it.
//!
//! A snapshot must hold no half frame and no unanswered request, so the link is *parked* first:
//!
//! ```text
//! Park ─►   the init freezes the containers and writes their files back
//! ◄─ Quiet  it sends nothing more; the steward has answered all that came before
//! Stop ─►   the steward's last frame
//! ◄─ Parked the init has read it
//! ```

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use hibernal_vm::{Ending, Plan};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

const HEADER_BYTES: usize = 6;
pub const LARGEST_PAYLOAD: usize = 1 << 20;
const READ_BYTES: usize = 64 << 10;
/// Nothing more is taken from a peer while it leaves this much unread.
const MOST_UNSENT: usize = 4 << 20;

const NOTE: u8 = 0;
const FILES: u8 = 1;
const DATA: u8 = 2;
const TAKEN: u8 = 3;

#[derive(Serialize, Deserialize)]
pub enum Note {
    /// `plan` comes with a steward's first, whether the machine has booted or has been restored.
    Run {
        now: Duration,
        seed: [u8; 32],
        plan: Option<Plan>,
    },
    Running,
    Ping {
        now: Duration,
    },
    Pong,
    Park,
    Quiet,
    Stop,
    Parked,
    Ended(Ending),
}

pub enum Frame {
    Note(Note),
    /// A FUSE request, or its reply.
    Files(Vec<u8>),
    Data(u8, Vec<u8>),
    /// One `Data` of that pipe has been passed on.
    Taken(u8),
}

#[derive(Default)]
pub struct Link {
    stream: Option<OwnedFd>,
    received: Vec<u8>,
    /// How much of that has been made into frames.
    parsed: usize,
    unsent: VecDeque<u8>,
}

impl Link {
    pub fn over(stream: OwnedFd) -> io::Result<Self> {
        rustix::fs::fcntl_setfl(&stream, rustix::fs::OFlags::NONBLOCK)?;
        Ok(Self { stream: Some(stream), ..Self::default() })
    }

    pub fn is_open(&self) -> bool {
        self.stream.is_some()
    }

    pub fn has_room(&self) -> bool {
        self.unsent.len() < MOST_UNSENT
    }

    pub fn tell(&mut self, note: &Note) {
        self.send(NOTE, 0, &serde_json::to_vec(note).expect("a note has only strings for keys"));
    }

    pub fn send_files(&mut self, message: &[u8]) {
        self.send(FILES, 0, message);
    }

    pub fn send_data(&mut self, pipe: u8, data: &[u8]) {
        self.send(DATA, pipe, data);
    }

    pub fn send_taken(&mut self, pipe: u8) {
        self.send(TAKEN, pipe, &[]);
    }

    fn send(&mut self, kind: u8, pipe: u8, payload: &[u8]) {
        self.unsent.extend([kind, pipe]);
        self.unsent.extend((payload.len() as u32).to_le_bytes());
        self.unsent.extend(payload);
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        // Frames that waited for room are taken up at the next chance to write.
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, self.has_room());
        flags.set(PollFlags::OUT, !self.unsent.is_empty() || self.header().is_some_and(|it| self.has(it.2)));
        Some(PollFd::new(self.stream.as_ref()?, flags))
    }

    /// Writes what the peer has room for.
    pub fn flush(&mut self) {
        while let Some(stream) = self.stream.as_ref().filter(|_| !self.unsent.is_empty()) {
            match rustix::io::write(stream, self.unsent.as_slices().0) {
                Ok(written) => drop(self.unsent.drain(..written)),
                Err(Errno::AGAIN | Errno::INTR) => return,
                Err(_) => self.stream = None,
            }
        }
    }

    /// Reads what has come, for [`Self::next`].
    pub fn fill(&mut self) {
        self.received.drain(..std::mem::take(&mut self.parsed));
        while let Some(stream) = self.stream.as_ref().filter(|_| self.received.len() < 2 * LARGEST_PAYLOAD) {
            self.received.reserve(READ_BYTES);
            match rustix::io::read(stream, rustix::buffer::spare_capacity(&mut self.received)) {
                Err(Errno::AGAIN | Errno::INTR) => return,
                Ok(0) | Err(_) => self.stream = None,
                Ok(_) => {}
            }
        }
    }

    pub fn next(&mut self) -> Result<Option<Frame>> {
        let Some((kind, pipe, length)) = self.header() else { return Ok(None) };
        ensure!(length <= LARGEST_PAYLOAD, "a frame of {length} bytes came over the link");
        if !self.has(length) {
            return Ok(None);
        }
        let payload = &self.received[self.parsed + HEADER_BYTES..][..length];
        self.parsed += HEADER_BYTES + length;
        Ok(Some(match kind {
            NOTE => Frame::Note(serde_json::from_slice(payload)?),
            FILES => Frame::Files(payload.into()),
            DATA => Frame::Data(pipe, payload.into()),
            TAKEN => Frame::Taken(pipe),
            _ => bail!("a frame of kind {kind} came over the link"),
        }))
    }

    fn header(&self) -> Option<(u8, u8, usize)> {
        let [kind, pipe, length @ ..] = *self.received[self.parsed..].first_chunk::<HEADER_BYTES>()?;
        Some((kind, pipe, u32::from_le_bytes(length) as usize))
    }

    fn has(&self, payload_bytes: usize) -> bool {
        self.received.len() - self.parsed >= HEADER_BYTES + payload_bytes
    }
}

/// Until something is ready, or for `patience`.
pub fn wait<'a>(interests: impl Iterator<Item = PollFd<'a>>, patience: Option<Duration>) -> Result<()> {
    let patience = patience.map(Timespec::try_from).transpose()?;
    match rustix::event::poll(&mut Vec::from_iter(interests), patience.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_frame_waits_for_its_end_and_one_too_large_is_refused() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let mut link = Link::over(ours.into()).unwrap();
        let mut after = |bytes: &[u8]| {
            theirs.write_all(bytes).unwrap();
            link.fill();
            link.next()
        };
        assert!(after(&[DATA, 7, 2, 0, 0, 0, b'a']).unwrap().is_none());
        assert!(matches!(after(b"b").unwrap(), Some(Frame::Data(7, data)) if data == b"ab"));
        assert!(after(&[FILES, 0, 1, 0, 16, 0]).is_err());
    }
}
