//! Calls, many at once on the guest's two streams.
//!
//! A frame is a mark, its kind, its call's number, its payload's length, the payload and a newline. Each
//! side may send only so much that the other has not taken, so a slow call never holds up another.

use std::ops::RangeInclusive;

/// No line begins with it.
pub const MARK: u8 = 1;
pub const TRAILER: u8 = b'\n';
pub const HEADER_BYTES: usize = 10;
pub const LARGEST_PAYLOAD: usize = 256 << 10;
/// Leaves room for the message round it.
pub const LARGEST_DATA: usize = LARGEST_PAYLOAD - 4096;
/// For each call, each way, in [`cost`]s.
pub const WINDOW: usize = 1 << 20;
pub const MOST_CALLS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// To the guest: the method's name, a NUL, and its first request.
    Open = 1,
    /// To the guest: more of the request's data. From it: one reply.
    Data,
    /// To the guest: 1 if the data was marked as whole, or 0. From it: a gRPC code, and its text.
    End,
    /// The cost of what has been taken, in four bytes.
    Credit,
    /// To the guest.
    Cancel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub call: u32,
    pub length: usize,
}

impl Header {
    pub fn encode(self) -> [u8; HEADER_BYTES] {
        let ([a, b, c, d], [e, f, g, h]) = (self.call.to_le_bytes(), (self.length as u32).to_le_bytes());
        [MARK, self.kind as u8, a, b, c, d, e, f, g, h]
    }

    pub fn decode([_, kind, a, b, c, d, e, f, g, h]: [u8; HEADER_BYTES]) -> Option<Self> {
        const LENGTHS: RangeInclusive<usize> = 0..=LARGEST_PAYLOAD;
        let kinds = [Kind::Open, Kind::Data, Kind::End, Kind::Credit, Kind::Cancel];
        Some(Self {
            kind: kinds.into_iter().find(|it| *it as u8 == kind)?,
            call: u32::from_le_bytes([a, b, c, d]),
            length: Some(u32::from_le_bytes([e, f, g, h]) as usize).filter(|it| LENGTHS.contains(it))?,
        })
    }
}

/// Even an empty payload takes memory.
pub fn cost(length: usize) -> usize {
    length + 128
}

/// Counts what a receiver has taken, so that credit goes back in few frames.
#[derive(Default)]
pub struct Taken(usize);

impl Taken {
    /// The payload of a credit, if one is due.
    pub fn add(&mut self, length: usize) -> Option<[u8; 4]> {
        self.0 += cost(length);
        (self.0 >= WINDOW / 4).then(|| (std::mem::take(&mut self.0) as u32).to_le_bytes())
    }
}

pub fn credit(payload: &[u8]) -> usize {
    payload.try_into().map_or(0, u32::from_le_bytes) as usize
}

/// Ends whatever a killed node had half sent, in a way that makes the guest drop it.
pub fn padding() -> String {
    " ".repeat(HEADER_BYTES + LARGEST_PAYLOAD + 1) + "\n"
}
