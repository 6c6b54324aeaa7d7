//! Follows a shell for one page, until either goes away.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hibernal_api::client::Result;
use hibernal_api::hibernal::process_event::Event;
use hibernal_api::hibernal::{Output, ProcessEvent, TerminalSize};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, Streaming};

use super::Terminal;
use super::screen::Screen;
use crate::wire::{aside, failure};

const FRAME_PERIOD: Duration = Duration::from_millis(25);
/// Emulated at a time, so that costly output stops soon after its page has gone.
const STEP_BYTES: usize = 4096;
const HANG_UP_TIMEOUT: Duration = Duration::from_secs(30);

struct Relay {
    terminal: Arc<Terminal>,
    page: mpsc::Sender<Bytes>,
    size: watch::Receiver<TerminalSize>,
    screen: Arc<Mutex<Screen>>,
    /// Of the next output.
    offset: i64,
    pid: Option<u32>,
}

/// The page gets lines of JSON: `attached`, `screen`, `asleep`, and at last `exit` or `error`.
pub async fn run(terminal: Arc<Terminal>, page: mpsc::Sender<Bytes>, session_ended: CancellationToken) {
    let mut size = terminal.size.subscribe();
    let first_size = *size.borrow_and_update();
    let screen = Arc::new(Screen::new(first_size).into());
    let mut relay =
        Relay { terminal: terminal.clone(), page: page.clone(), size, screen, offset: 0, pid: None };
    // Not cut short, or a shell could start after the hang-up.
    let started = terminal.shell.start(first_size).await;
    let has_exited = tokio::select! {
        has_exited = relay.until_exit(started) => has_exited,
        () = page.closed() => false,
        () = session_ended.cancelled() => false,
    };
    if !has_exited {
        // There is nobody left to tell of a failure.
        let _ = timeout(HANG_UP_TIMEOUT, terminal.shell.hang_up(relay.pid)).await;
    }
}

impl Relay {
    async fn until_exit(&mut self, started: Result<Streaming<ProcessEvent>>) -> bool {
        let ended = async { self.across_suspends(started?).await }.await;
        let last =
            ended.as_ref().map_or_else(|it| json!({"error": failure(it)}), |code| json!({"exit": code}));
        self.tell(last).await;
        ended.is_ok()
    }

    async fn across_suspends(&mut self, mut events: Streaming<ProcessEvent>) -> Result<i32> {
        let terminal = self.terminal.clone();
        loop {
            let ended = self.follow(events).await;
            let typed = terminal.typed.notified();
            let _ = self.page.send(self.frame().await?).await;
            match ended {
                Err(status) if status.code() == Code::Unavailable => self.tell(json!({"asleep": true})).await,
                ended => return ended,
            }
            // Attaching would wake the actor.
            typed.await;
            events = terminal.shell.attach(self.offset).await?;
        }
    }

    /// Returns the exit code. A page that reads slowly gets fewer frames, and holds nothing up.
    async fn follow(&mut self, mut events: Streaming<ProcessEvent>) -> Result<i32> {
        let (mut is_stale, mut next_frame) = (true, Instant::now());
        let page = self.page.clone();
        loop {
            let turn = async {
                sleep_until(next_frame).await;
                page.reserve().await
            };
            is_stale = tokio::select! {
                event = events.message() => {
                    match event?.ok_or_else(|| Status::unavailable("the shell's output ended"))?.event {
                        Some(Event::Started(process)) => {
                            self.pid = Some(process.pid);
                            self.tell(json!({"attached": self.terminal.shell.tag})).await;
                        }
                        Some(Event::Output(output)) => self.show(output).await?,
                        Some(Event::Exit(exit)) => return Ok(exit.code),
                        None => {}
                    }
                    true
                }
                Ok(()) = self.size.changed() => {
                    let size = *self.size.borrow_and_update();
                    self.screen.lock().resize(size);
                    // A wrong size is no reason to end the shell.
                    let _ = self.terminal.shell.resize(size).await;
                    true
                }
                Ok(turn) = turn, if is_stale => {
                    turn.send(self.frame().await?);
                    next_frame = Instant::now() + FRAME_PERIOD;
                    false
                }
            };
        }
    }

    async fn show(&mut self, output: Output) -> Result<()> {
        self.offset = output.offset.saturating_add(output.data.len() as i64);
        for step in output.data.chunks(STEP_BYTES) {
            let (screen, step) = (self.screen.clone(), step.to_vec());
            aside(move || screen.lock().feed(&step)).await?;
        }
        Ok(())
    }

    async fn frame(&self) -> Result<Bytes> {
        let screen = self.screen.clone();
        aside(move || format!("{{\"screen\":{}}}\n", screen.lock().frame()).into()).await
    }

    async fn tell(&self, message: Value) {
        let _ = self.page.send(format!("{message}\n").into()).await;
    }
}
