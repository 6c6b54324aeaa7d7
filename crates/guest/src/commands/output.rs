//! The last of what a command has printed, and how far each of its readers has got.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::proto::process_event::Event;
use crate::proto::{Exit, Output};
use crate::sync::Monitor;

const KEPT_BYTES: usize = 1 << 20;
const PIECE_BYTES: usize = 64 << 10;
/// Bounds the pieces of a command that writes a byte at a time to each stream in turn.
const MOST_PIECES: usize = 8192;
/// How long the command waits for a reader while another waits for the command, or for a lost one to return.
const SHORT_PATIENCE: Duration = Duration::from_secs(2);
/// How long it waits for one that may be skipped.
const LONG_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Transcript(Monitor<Kept>);

#[derive(Default)]
struct Kept {
    pieces: VecDeque<Piece>,
    /// The offset after the last byte.
    end: i64,
    exit: Option<Exit>,
    readers: BTreeMap<u64, Reader>,
    joined: u64,
    /// Since when the oldest piece has been kept only for a reader.
    held_since: Option<Instant>,
}

struct Piece {
    offset: i64,
    is_stderr: bool,
    data: Vec<u8>,
}

struct Reader {
    offset: i64,
    may_skip: bool,
    left_at: Option<Instant>,
}

impl Piece {
    fn end(&self) -> i64 {
        self.offset + self.data.len() as i64
    }
}

impl Kept {
    fn bytes(&self) -> usize {
        self.pieces.front().map_or(0, |oldest| (self.end - oldest.offset) as usize)
    }

    /// Drops old pieces, and says whether that was enough.
    fn trim(&mut self, now: Instant) -> bool {
        while let Some(oldest) = self.pieces.front()
            && (self.bytes() - oldest.data.len() >= KEPT_BYTES || self.pieces.len() > MOST_PIECES)
        {
            let held = now - *self.held_since.get_or_insert(now);
            let is_anyone_waiting =
                self.readers.values().any(|it| it.left_at.is_none() && it.offset == self.end);
            let holds = |reader: &Reader| match reader.left_at {
                Some(left_at) => now - left_at < SHORT_PATIENCE,
                None if is_anyone_waiting => held < SHORT_PATIENCE,
                None => !reader.may_skip || held < LONG_PATIENCE,
            };
            if self.readers.values().any(|it| (oldest.offset..oldest.end()).contains(&it.offset) && holds(it))
            {
                return false;
            }
            self.pieces.pop_front();
            self.held_since = None;
        }
        true
    }
}

impl Transcript {
    pub fn add(&self, is_stderr: bool, data: &[u8]) {
        self.0.change(|kept| {
            match kept.pieces.back_mut() {
                Some(last) if last.is_stderr == is_stderr && last.data.len() + data.len() <= PIECE_BYTES => {
                    last.data.extend_from_slice(data);
                }
                _ => kept.pieces.push_back(Piece { offset: kept.end, is_stderr, data: data.into() }),
            }
            kept.end += data.len() as i64;
        });
    }

    /// Says whether more may be added.
    pub fn make_room(&self, patience: Duration) -> bool {
        self.0.briefly_until(patience, |kept| kept.trim(Instant::now())).held_since.is_none()
    }

    pub fn close(&self, exit: Exit) {
        self.0.change(|kept| kept.exit = Some(exit));
    }

    pub fn exit(&self) -> Option<Exit> {
        self.0.lock().exit
    }

    pub fn bytes(&self) -> usize {
        self.0.lock().bytes()
    }

    pub fn forget(&self) {
        self.0.lock().pieces = VecDeque::new();
    }

    pub fn is_followed(&self) -> bool {
        self.0.lock().readers.values().any(|reader| reader.left_at.is_none())
    }

    /// An offset below 0 stands for the end.
    pub fn join(&self, offset: i64, may_skip: bool) -> u64 {
        self.0.change(|kept| {
            let offset = if offset < 0 { kept.end } else { offset.min(kept.end) };
            kept.readers.retain(|_, reader| reader.left_at.is_none());
            kept.joined += 1;
            kept.readers.insert(kept.joined, Reader { offset, may_skip, left_at: None });
            kept.joined
        })
    }

    pub fn abandon(&self, reader: u64) {
        self.0.change(|kept| {
            kept.readers.get_mut(&reader).map(|it| *it.left_at.get_or_insert_with(Instant::now))
        });
    }

    /// Waits for output or the exit. `None` once the reader has been abandoned.
    pub fn next(&self, reader: u64) -> Option<Event> {
        drop(self.0.until(|kept| {
            let is_behind = |it: &Reader| it.left_at.is_some() || it.offset < kept.end;
            kept.exit.is_some() || kept.readers.get(&reader).is_none_or(is_behind)
        }));
        self.0.change(|kept| {
            let reader = kept.readers.get_mut(&reader).filter(|reader| reader.left_at.is_none())?;
            if reader.offset == kept.end {
                return kept.exit.map(Event::Exit);
            }
            // With nothing left, an empty piece tells of the jump.
            let forgotten = Piece { offset: kept.end, is_stderr: false, data: Vec::new() };
            let place = kept.pieces.partition_point(|piece| piece.end() <= reader.offset);
            let piece = kept.pieces.get(place).unwrap_or(&forgotten);
            let offset = std::mem::replace(&mut reader.offset, piece.end()).max(piece.offset);
            let data = Bytes::copy_from_slice(&piece.data[(offset - piece.offset) as usize..]);
            Some(Event::Output(Output { is_stderr: piece.is_stderr, data, offset }))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One piece too full.
    fn overfull(transcript: &Transcript) {
        (0..=KEPT_BYTES / PIECE_BYTES).for_each(|_| transcript.add(false, &[0; PIECE_BYTES]));
    }

    fn has_room_after(transcript: &Transcript, wait: Duration) -> bool {
        let (mut kept, now) = (transcript.0.lock(), Instant::now());
        kept.held_since = Some(now);
        kept.trim(now + wait)
    }

    #[test]
    fn only_a_lone_reader_that_may_not_be_skipped_is_waited_for_without_end() {
        for (may_skip, has_rival, has_left, patience) in [
            (false, false, false, None),
            (true, false, false, Some(LONG_PATIENCE)),
            (false, true, false, Some(SHORT_PATIENCE)),
            (false, false, true, Some(SHORT_PATIENCE)),
        ] {
            let transcript = Transcript::default();
            let reader = transcript.join(0, may_skip);
            overfull(&transcript);
            has_rival.then(|| transcript.join(-1, false));
            has_left.then(|| transcript.abandon(reader));
            assert!(!has_room_after(&transcript, Duration::ZERO));
            assert_eq!(
                has_room_after(&transcript, patience.unwrap_or(Duration::from_hours(9))),
                patience.is_some()
            );
        }
    }

    #[test]
    fn a_reader_is_told_what_it_missed() {
        let transcript = Transcript::default();
        overfull(&transcript);
        assert!(has_room_after(&transcript, Duration::ZERO));
        let first_offset = || match transcript.next(transcript.join(0, false)) {
            Some(Event::Output(output)) => output.offset as usize,
            other => panic!("{other:?}"),
        };
        assert_eq!(first_offset(), PIECE_BYTES);
        transcript.forget();
        assert_eq!(first_offset(), KEPT_BYTES + PIECE_BYTES);
    }
}
