//! Progress on standard error: a bar on a terminal, and otherwise a line for each phase.

use std::time::Duration;

use hibernal_api::ate;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::output::note;

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);
const BAR: &str = "{spinner} {msg} {wide_bar} {bytes}/{total_bytes} ({bytes_per_sec})";
const SPINNER: &str = "{spinner} {msg} ({elapsed})";

/// Cleared when dropped.
pub struct Progress {
    subject: String,
    phase: String,
    bar: ProgressBar,
}

impl Progress {
    pub fn new(subject: impl Into<String>) -> Self {
        let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
        Self { subject: subject.into(), phase: String::new(), bar }
    }

    /// A total of 0 stands for an unknown one.
    pub fn show(&mut self, phase: &str, done_bytes: u64, total_bytes: u64) {
        let changed = self.phase != phase;
        if changed {
            phase.clone_into(&mut self.phase);
        }
        let message = format!("{}: {phase}", self.subject);
        if self.bar.is_hidden() {
            if changed {
                note(message);
            }
            return;
        }
        let template = if total_bytes > 0 { BAR } else { SPINNER };
        self.bar.set_style(ProgressStyle::with_template(template).expect("the templates are well formed"));
        self.bar.update(|state| {
            state.set_len(total_bytes);
            state.set_pos(done_bytes);
        });
        if changed {
            self.bar.set_message(message);
            self.bar.enable_steady_tick(REDRAW_INTERVAL);
        }
    }

    pub fn report(&mut self, progress: Option<ate::Progress>) {
        if let Some(ate::Progress { phase, done_bytes, total_bytes }) = progress {
            self.show(&phase, done_bytes.unsigned_abs(), total_bytes.unsigned_abs());
        }
    }
}
