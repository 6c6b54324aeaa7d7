//! A line for each decision. Lines are gathered for a moment, so that a request makes no system call.

use std::fmt::{Display, Write};
use std::time::Duration;

use hibernal_proxy::Refusal;
use hibernal_telemetry::metrics::METRICS;
use parking_lot::Mutex;
use tokio::sync::Notify;

const PERIOD: Duration = Duration::from_millis(100);
const MOST_PENDING: usize = 256;
/// How far back a repeat is looked for.
const RECENT: usize = 8;
const LONGEST_QUOTE: usize = 256;

pub struct Audit {
    log: Box<dyn Fn(&str) + Send + Sync>,
    /// Each with how often it came.
    pending: Mutex<Vec<(String, u32)>>,
    last_refusal: Mutex<Option<String>>,
    added: Notify,
}

impl Audit {
    pub fn new(log: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self {
            log: Box::new(log),
            pending: Mutex::default(),
            last_refusal: Mutex::default(),
            added: Notify::new(),
        }
    }

    pub fn allow(&self, what: impl Display) {
        self.add(format!("allow {what}"));
    }

    pub fn deny(&self, what: impl Display, refusal: &Refusal) {
        let refused = format!("{what} {}", refusal.reason.replace(char::is_control, " "));
        self.add(format!("deny {refused}"));
        *self.last_refusal.lock() = Some(refused);
    }

    pub fn last_refusal(&self) -> Option<String> {
        self.last_refusal.lock().clone()
    }

    pub async fn keep_flushing(&self) {
        loop {
            self.added.notified().await;
            tokio::time::sleep(PERIOD).await;
            self.flush();
        }
    }

    pub fn flush(&self) {
        self.write(&mut self.pending.lock());
    }

    pub fn add(&self, line: String) {
        if line.starts_with("allow") { &METRICS.egress_allowed } else { &METRICS.egress_denied }.inc();
        let mut pending = self.pending.lock();
        if let Some((_, count)) = pending.iter_mut().rev().take(RECENT).find(|(earlier, _)| *earlier == line)
        {
            return *count += 1;
        }
        pending.push((line, 1));
        match pending.len() {
            1 => self.added.notify_one(),
            MOST_PENDING => self.write(&mut pending),
            _ => {}
        }
    }

    fn write(&self, pending: &mut Vec<(String, u32)>) {
        let mut lines = String::new();
        for (line, count) in std::mem::take(pending) {
            let _ = if count == 1 { writeln!(lines, "{line}") } else { writeln!(lines, "{line} (x{count})") };
        }
        if !lines.is_empty() {
            (self.log)(&lines);
        }
    }
}

/// The requests that a suspend cuts add their lines after the last flush.
impl Drop for Audit {
    fn drop(&mut self) {
        self.flush();
    }
}

/// An actor's own text, made safe for a line and a terminal.
pub fn quoted(text: &str) -> impl Display {
    text.as_bytes()[..text.len().min(LONGEST_QUOTE)].escape_ascii()
}
