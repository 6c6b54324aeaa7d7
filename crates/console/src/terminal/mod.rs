//! Terminals. Each is emulated here, so that a page only draws rows of text and sends keys.

mod relay;
mod screen;
mod shell;

use std::sync::{Arc, Weak};

use hibernal_api::ate::ObjectRef;
use hibernal_api::client::Result;
use hibernal_api::hibernal::TerminalSize;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, watch};
use tonic::Status;

use self::shell::Shell;
use crate::sessions::Session;
use crate::wire::{self, Response};

/// Each holds one of the browser's six connections, and its tabs need the others.
const MOST_PER_SESSION: usize = 4;
const MOST_COLUMNS: u32 = 500;
const MOST_ROWS: u32 = 200;

#[derive(Default)]
pub struct Terminals(Mutex<Vec<Weak<Terminal>>>);

struct Terminal {
    shell: Shell,
    size: watch::Sender<TerminalSize>,
    typed: Notify,
}

#[derive(Deserialize)]
pub struct Opening {
    atespace: String,
    name: String,
    container: String,
    size: Size,
}

/// A page sends the next only once this one is answered, which keeps keys in order.
#[derive(Deserialize)]
pub struct Input {
    keys: String,
    size: Size,
}

#[derive(Deserialize)]
struct Size {
    columns: u32,
    rows: u32,
}

impl Size {
    fn bounded(&self) -> TerminalSize {
        TerminalSize { columns: self.columns.clamp(2, MOST_COLUMNS), rows: self.rows.clamp(1, MOST_ROWS) }
    }
}

impl Terminals {
    /// The shell lasts as long as the response is read.
    pub fn open(&self, runtime: &Handle, session: &Session, opening: Opening) -> Result<Response> {
        let mut open = self.0.lock();
        open.retain(|terminal| terminal.strong_count() > 0);
        if open.len() >= MOST_PER_SESSION {
            let problem = format!("{MOST_PER_SESSION} terminals are open in this browser; close one first");
            return Err(Status::resource_exhausted(problem));
        }
        let Opening { atespace, name, container, size } = opening;
        let shell = Shell::new(session.caller.channel.clone(), ObjectRef { atespace, name }, container);
        let terminal =
            Arc::new(Terminal { shell, size: watch::Sender::new(size.bounded()), typed: Notify::new() });
        open.push(Arc::downgrade(&terminal));
        let (page, mut lines) = mpsc::channel(1);
        runtime.spawn(relay::run(terminal, page, session.ended.clone()));
        Ok(wire::streamed(
            "application/x-ndjson",
            futures::stream::poll_fn(move |context| lines.poll_recv(context)),
        ))
    }

    pub async fn input(&self, tag: &str, Input { keys, size }: Input) -> Result<()> {
        let terminal = self.0.lock().iter().filter_map(Weak::upgrade).find(|it| it.shell.tag == tag);
        let terminal = terminal.ok_or_else(|| Status::not_found("the shell has ended"))?;
        let size = size.bounded();
        terminal.size.send_if_modified(|old| std::mem::replace(old, size) != size);
        if keys.is_empty() {
            return Ok(());
        }
        let sent = terminal.shell.send(keys.into()).await;
        terminal.typed.notify_waiters();
        sent
    }
}
