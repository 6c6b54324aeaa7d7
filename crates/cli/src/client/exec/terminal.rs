//! The terminal that this program runs on.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use hibernal_api::hibernal::TerminalSize;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

pub const DEFAULT_SIZE: TerminalSize = TerminalSize { columns: 80, rows: 24 };

pub fn size() -> Option<TerminalSize> {
    let sizes = [stdout(), stdin(), stderr()].into_iter().filter_map(|stream| tcgetwinsize(stream).ok());
    sizes
        .map(|size| TerminalSize { columns: size.ws_col.into(), rows: size.ws_row.into() })
        .find(|size| size.columns > 0 && size.rows > 0)
}

/// Until it is dropped, each key arrives as it is typed, Ctrl-C too, and is not echoed.
pub struct RawMode(Termios);

impl RawMode {
    /// `None` unless standard input is a terminal.
    pub fn enter() -> Result<Option<Self>> {
        let enter = || {
            let before = tcgetattr(stdin())?;
            let mut raw = before.clone();
            raw.make_raw();
            tcsetattr(stdin(), OptionalActions::Now, &raw).map(|()| Self(before))
        };
        io::stdin().is_terminal().then(enter).transpose().context("cannot put the terminal in raw mode")
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // It fails only if the terminal has gone.
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
