//! An actor's bytes as a bounded amount of text, cut only between characters.

use std::collections::VecDeque;

/// What a model is given at once, unless it asks for more.
pub const PAGE_BYTES: usize = 32 << 10;
const HEAD_BYTES: usize = PAGE_BYTES / 8;
/// The larger part, since a command's verdict comes last. Two streams make a page.
const TAIL_BYTES: usize = PAGE_BYTES / 2 - HEAD_BYTES;

/// How many bytes at the end begin a character that is not whole.
pub fn unfinished(bytes: &[u8]) -> usize {
    let is_unfinished = |count: &usize| {
        let error = str::from_utf8(&bytes[bytes.len() - count..]).err();
        error.is_some_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (1..=bytes.len().min(3)).find(is_unfinished).unwrap_or(0)
}

/// How many bytes at the start end a character that began before.
pub fn left_over(bytes: &[u8]) -> usize {
    bytes.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count()
}

/// The start and the end of one stream of output.
pub struct Excerpt {
    head: Vec<u8>,
    head_bytes: usize,
    /// The command's offset at which the head ends.
    head_end: i64,
    tail: VecDeque<u8>,
    cut: u64,
}

impl Excerpt {
    pub fn of_both_ends() -> Self {
        Self { head: Vec::new(), head_bytes: HEAD_BYTES, head_end: 0, tail: VecDeque::new(), cut: 0 }
    }

    /// It cuts nothing from a page.
    pub fn of_page() -> Self {
        Self { head_bytes: PAGE_BYTES, ..Self::of_both_ends() }
    }

    pub fn push(&mut self, offset: i64, data: &[u8]) {
        let (first, rest) = data.split_at(data.len().min(self.head_bytes - self.head.len()));
        if !first.is_empty() {
            self.head.extend(first);
            self.head_end = offset.saturating_add(first.len() as i64);
        }
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(TAIL_BYTES);
        self.tail.drain(..excess);
        self.cut += excess as u64;
    }

    /// Drops a last character that is not whole yet, and says how many bytes it had.
    pub fn hold_back(&mut self) -> usize {
        if self.cut == 0 {
            self.head.extend(self.tail.drain(..));
        }
        let count = unfinished(if self.cut == 0 { &self.head } else { self.tail.make_contiguous() });
        if self.cut == 0 {
            self.head.truncate(self.head.len() - count);
        } else {
            self.tail.truncate(self.tail.len() - count);
        }
        count
    }

    pub fn is_cut(&self) -> bool {
        self.cut > 0
    }

    pub fn into_text(self) -> String {
        let (head, tail) = (self.head, Vec::from(self.tail));
        if self.cut == 0 {
            return String::from_utf8_lossy(&[head, tail].concat()).into();
        }
        let (before, after) = (unfinished(&head), left_over(&tail));
        format!(
            "{}\n[{} bytes cut here; read_output with offset {} goes on from this point]\n{}",
            String::from_utf8_lossy(&head[..head.len() - before]),
            self.cut + (before + after) as u64,
            self.head_end.saturating_sub(before as i64),
            String::from_utf8_lossy(&tail[after..]),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn excerpt(text: &str, piece_bytes: usize) -> Excerpt {
        let mut excerpt = Excerpt::of_both_ends();
        for (number, piece) in text.as_bytes().chunks(piece_bytes).enumerate() {
            excerpt.push((number * piece_bytes) as i64, piece);
        }
        excerpt
    }

    #[test]
    fn what_fits_is_whole() {
        let text = "名".repeat((HEAD_BYTES + TAIL_BYTES) / 3);
        assert_eq!(excerpt(&text, 7).into_text(), text);
    }

    #[test]
    fn a_cut_splits_no_character_and_accounts_for_every_byte() {
        for (padding, piece_bytes) in [(0, 1), (1, 1000), (2, 1 << 20), (3, 5)] {
            let text = format!("{0}{1}{0}", "a".repeat(padding), "🦀".repeat(PAGE_BYTES));
            let shown = excerpt(&text, piece_bytes).into_text();
            let [head, note, tail] = shown.split('\n').collect::<Vec<_>>()[..] else { panic!("{shown}") };
            assert!(text.starts_with(head) && text.ends_with(tail));
            let cut = text.len() - head.len() - tail.len();
            assert!(note.starts_with(&format!("[{cut} bytes")), "{note}");
            assert!(note.contains(&format!("offset {} ", head.len())), "{note}");
        }
    }

    #[test]
    fn only_the_start_of_a_character_is_held_back() {
        for (bytes, count) in [(&b"a\xf0\x9f\xa6"[..], 3), ("é".as_bytes(), 0), (b"\xff", 0), (b"", 0)] {
            let mut excerpt = Excerpt::of_page();
            excerpt.push(0, bytes);
            assert_eq!(excerpt.hold_back(), count);
        }
    }
}
