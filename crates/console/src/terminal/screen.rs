//! The terminal emulator: a command's bytes go in, and the rows that changed come out.

use std::collections::VecDeque;

use avt::{Cell, Color, Observation, Observer, Pen, Row};
use hibernal_api::hibernal::TerminalSize;
use serde_json::{Value, json};

/// As many as the page keeps.
const SCROLLBACK_ROWS: usize = 2000;
/// In one frame, since each cell may have a colour of its own.
const SCROLLED_RUNS: usize = 40_000;
/// The emulator drops rows only between feeds, and eight bytes can print 65,535 characters.
const FEED_BYTES: usize = 64;

pub struct Screen {
    terminal: avt::Terminal,
    scrolled: Scrolled,
    /// What the page has.
    shown: Vec<Vec<Cell>>,
    /// The start of a character whose end has not come.
    unfinished: Vec<u8>,
}

/// The rows that have left the top since the last frame.
#[derive(Default)]
struct Scrolled(VecDeque<Vec<Cell>>);

impl Observer for Scrolled {
    type Output = ();

    fn evicted(&mut self, _: &mut Observation<'_>, row: &Row) {
        if self.0.len() == SCROLLBACK_ROWS {
            self.0.pop_front();
        }
        self.0.push_back(written(row).into());
    }

    fn end(&mut self, _: &mut Observation<'_>) {}
}

impl Screen {
    pub fn new(size: TerminalSize) -> Self {
        let terminal = avt::Terminal::new(1, 1).expect("neither is zero");
        let mut screen =
            Self { terminal, scrolled: Scrolled::default(), shown: Vec::new(), unfinished: Vec::new() };
        screen.resize(size);
        screen
    }

    pub fn resize(&mut self, size: TerminalSize) {
        self.terminal.resize_with(size.columns as usize, size.rows as usize, &mut self.scrolled);
    }

    pub fn feed(&mut self, output: &[u8]) {
        for piece in output.chunks(FEED_BYTES) {
            self.unfinished.extend(piece);
            let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
            let may_go_on = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
            let whole = self.unfinished.len() - if may_go_on { tail.len() } else { 0 };
            self.terminal.feed_with(&*String::from_utf8_lossy(&self.unfinished[..whole]), &mut self.scrolled);
            self.unfinished.drain(..whole);
        }
    }

    /// What has changed since the last frame.
    pub fn frame(&mut self) -> Value {
        let (columns, height) = self.terminal.size();
        self.shown.resize(height, Vec::new());
        let mut rows = Vec::new();
        for (index, (row, shown)) in self.terminal.screen().visible_rows().zip(&mut self.shown).enumerate() {
            if written(row) != shown.as_slice() {
                *shown = written(row).into();
                rows.push(json!([index, runs(shown)]));
            }
        }
        let mut held = 0;
        let newest = self.scrolled.0.drain(..).rev().map(|row| runs(&row));
        let mut scrolled = Vec::from_iter(newest.take_while(|runs| {
            held += runs.len();
            held <= SCROLLED_RUNS
        }));
        scrolled.reverse();
        let cursor = self.terminal.cursor();
        json!({
            "height": height,
            "rows": rows,
            "scrolled": scrolled,
            "cursor": cursor.visible.then_some([cursor.col.min(columns - 1), cursor.row]),
            "applicationKeys": self.terminal.cursor_key_app_mode(),
            "bracketedPaste": self.terminal.bracketed_paste_mode(),
        })
    }
}

/// Without the blanks at its end.
fn written(row: &Row) -> &[Cell] {
    let last = row.cells().iter().rposition(|cell| cell.char() != ' ' || !cell.pen().is_default());
    &row.cells()[..last.map_or(0, |last| last + 1)]
}

/// A wide character is a run of its own, so that the page can give it exactly two columns.
fn runs(cells: &[Cell]) -> Vec<Value> {
    let alike = cells.chunk_by(|a, b| a.pen() == b.pen() && a.width() == 1 && b.width() == 1);
    let run = |cells: &[Cell]| {
        let (text, pen) = (String::from_iter(cells.iter().map(Cell::char)), cells[0].pen());
        json!([text, styles(pen, cells[0].width() == 2), colour(pen.foreground()), colour(pen.background())])
    };
    alike.filter(|cells| cells[0].width() > 0).map(run).collect()
}

fn styles(pen: &Pen, is_wide: bool) -> Vec<&'static str> {
    let all = [
        ("bold", pen.is_bold()),
        ("faint", pen.is_faint()),
        ("italic", pen.is_italic()),
        ("underline", pen.is_underline()),
        ("strike", pen.is_strikethrough()),
        ("inverse", pen.is_inverse()),
        ("wide", is_wide),
    ];
    all.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)).collect()
}

fn colour(colour: Option<Color>) -> Value {
    match colour {
        None => Value::Null,
        Some(Color::Indexed(index)) => index.into(),
        Some(Color::RGB(rgb)) => format!("#{:02x}{:02x}{:02x}", rgb.r, rgb.g, rgb.b).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn screen() -> Screen {
        Screen::new(TerminalSize { columns: 10, rows: 2 })
    }

    #[test]
    fn characters_may_be_split_or_broken() {
        let mut screen = screen();
        b"\xc3\xa9\xff\x1b[31m\xe7\x95\x8c!".iter().for_each(|&byte| screen.feed(&[byte]));
        let runs = json!([["é\u{fffd}", [], null, null], ["界", ["wide"], 1, null], ["!", [], 1, null]]);
        assert_eq!(screen.frame()["rows"], json!([[0, runs]]));
        assert_eq!(screen.frame()["rows"], json!([]));
    }

    #[test]
    fn a_frame_holds_only_the_last_of_a_flood() {
        let mut screen = screen();
        (0..3 * SCROLLBACK_ROWS).for_each(|number| screen.feed(format!("{number}\r\n").as_bytes()));
        let frame = screen.frame();
        assert_eq!(frame["scrolled"].as_array().unwrap().len(), SCROLLBACK_ROWS);
        assert_eq!(frame["scrolled"][SCROLLBACK_ROWS - 1][0][0], "5998");
        assert_eq!(frame["rows"][0][1][0][0], "5999");
    }

    #[test]
    fn a_flood_of_colours_makes_a_bounded_frame() {
        let mut screen = Screen::new(TerminalSize { columns: 100, rows: 2 });
        screen.feed("\x1b[31ma\x1b[32mb".repeat(SCROLLED_RUNS).as_bytes());
        assert_eq!(screen.frame()["scrolled"].as_array().unwrap().len(), SCROLLED_RUNS / 100);
    }
}
