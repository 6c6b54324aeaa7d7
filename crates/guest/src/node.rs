//! The two streams between the guest and its node.

use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};

use hibernal_guest::frame::{HEADER_BYTES, Header, Kind, MARK, TRAILER};
use hibernal_guest::{Report, Request};

use hibernal_guest::sync::Monitor;

pub enum Heard {
    Request(Request),
    Frame(Header, Vec<u8>),
    /// What a killed node left unfinished.
    Nonsense,
}

pub fn hear(input: &mut BufReader<impl Read>) -> io::Result<Heard> {
    if *input.fill_buf()?.first().ok_or(io::ErrorKind::UnexpectedEof)? != MARK {
        let mut line = Vec::new();
        input.read_until(b'\n', &mut line)?;
        return Ok(serde_json::from_slice(&line).map_or(Heard::Nonsense, Heard::Request));
    }
    let mut header = [0; HEADER_BYTES];
    input.read_exact(&mut header)?;
    let Some(header) = Header::decode(header) else { return Ok(Heard::Nonsense) };
    let mut payload = vec![0; header.length + 1];
    input.read_exact(&mut payload)?;
    Ok(if payload.pop() == Some(TRAILER) { Heard::Frame(header, payload) } else { Heard::Nonsense })
}

#[derive(Default)]
pub struct Mouth(Monitor<Speech>);

#[derive(Default)]
pub struct Speech {
    pub report: Report,
    pub is_hushed: bool,
    /// Grows with each greeting. Only the calls of the newest may speak.
    pub session: u64,
}

impl Mouth {
    pub fn session(&self) -> u64 {
        self.0.lock().session
    }

    /// Makes a change, and tells the node in the same breath.
    pub fn report(&self, change: impl FnOnce(&mut Speech)) {
        self.0.change(|speech| {
            change(speech);
            if let Ok(line) = serde_json::to_string(&speech.report) {
                // This fails while the node is down. It asks again when it is back.
                let _ = io::stderr().write_all((line + "\n").as_bytes());
            }
        });
    }

    /// All in one write, which costs more than the bytes do.
    pub fn send(&self, session: u64, call: u32, frames: &[(Kind, &[u8])]) -> io::Result<()> {
        let header = |&(kind, payload): &(Kind, &[u8])| Header { kind, call, length: payload.len() }.encode();
        let headers: Vec<_> = frames.iter().map(header).collect();
        let parts = headers.iter().zip(frames).flat_map(|(header, frame)| [&header[..], frame.1, &[TRAILER]]);
        let mut parts: Vec<_> = parts.map(IoSlice::new).collect();

        let speech = self.0.until(|speech| !speech.is_hushed);
        if speech.session != session {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let mut rest = &mut parts[..];
        while !rest.is_empty() {
            let written = io::stderr().write_vectored(rest)?;
            IoSlice::advance_slices(&mut rest, written);
        }
        Ok(())
    }
}

#[cfg(test)]
mod fuzz;
