//! What happens to a valid input on its way to a parser: a few edits, and arriving in pieces.

use proptest::prelude::*;
use proptest::sample::{Index, select};

/// The edges of binary numbers, in either byte order.
const NUMBERS: &[&[u8]] =
    &[b"\0", b"\x01", b"\x7f", b"\x80", b"\xff", b"\0\0\0\0", b"\xff\xff", b"\xff\xff\xff\x7f", &[0xff; 8]];
/// Past the limits on heads and lines.
const LONGEST_REPEAT: usize = 80 << 10;
/// Some parsers start again at each piece.
const MOST_PIECES: usize = 256;

#[derive(Clone, Debug)]
pub struct Mishap {
    edits: Vec<(Index, Edit)>,
    piece_bytes: usize,
}

#[derive(Clone, Debug)]
enum Edit {
    Flip { bit: u8 },
    Overwrite(&'static [u8]),
    Insert(&'static [u8]),
    Remove { length: usize },
    Repeat { length: usize, total: usize },
    Splice { from: Index, length: usize },
    Cut,
}

/// `words` mean something in the format. A quarter of the mishaps edit nothing.
pub fn mishap(words: &'static [&'static [u8]]) -> BoxedStrategy<Mishap> {
    let word = || prop_oneof![2 => select(words), 1 => select(NUMBERS)];
    let edit = prop_oneof![
        8 => (0..8u8).prop_map(|bit| Edit::Flip { bit }),
        12 => word().prop_map(Edit::Overwrite),
        6 => word().prop_map(Edit::Insert),
        4 => (1..40usize).prop_map(|length| Edit::Remove { length }),
        3 => (any::<Index>(), 1..600usize).prop_map(|(from, length)| Edit::Splice { from, length }),
        1 => (1..40usize, 1..LONGEST_REPEAT).prop_map(|(length, total)| Edit::Repeat { length, total }),
        2 => Just(Edit::Cut),
    ];
    (prop::collection::vec((any::<Index>(), edit), 0..4), prop_oneof![1..8usize, 1..40_000usize])
        .prop_map(|(edits, piece_bytes)| Mishap { edits, piece_bytes })
        .boxed()
}

impl Mishap {
    pub fn damage(&self, sound: &[u8]) -> Vec<u8> {
        let mut bytes = sound.to_vec();
        for (place, edit) in &self.edits {
            if bytes.is_empty() {
                break;
            }
            let (at, size) = (place.index(bytes.len()), bytes.len());
            let span = |start: usize, length: usize| start..size.min(start + length);
            let (replaced, new) = match *edit {
                Edit::Flip { bit } => (1, vec![bytes[at] ^ 1 << bit]),
                Edit::Overwrite(word) => (word.len(), word.into()),
                Edit::Insert(word) => (0, word.into()),
                Edit::Remove { length } => (length, Vec::new()),
                Edit::Repeat { length, total } => (0, bytes[span(at, length)].repeat(total / length)),
                Edit::Splice { from, length } => (0, bytes[span(from.index(size), length)].into()),
                Edit::Cut => (size, Vec::new()),
            };
            bytes.splice(span(at, replaced), new);
        }
        bytes
    }

    /// How much of `input` arrives at a time.
    pub fn piece_bytes(&self, input: &[u8]) -> usize {
        self.piece_bytes.max(input.len() / MOST_PIECES)
    }
}
