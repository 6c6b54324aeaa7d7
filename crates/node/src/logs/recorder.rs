//! Copying a sandbox's output into its actor's log.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;
use std::{io, iter};

use hibernal_api::ate::ActorCrash;
use hibernal_sandbox::{OUTPUT_BUFFER, Sandbox};
use parking_lot::Mutex;
use tokio::net::unix::pipe;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::file::{Log, Reader};

const CHUNK_BYTES: usize = 32 << 10;
/// For each container. A faster writer is slowed down, and loses nothing.
const BYTES_PER_SECOND: f64 = (32 << 20) as f64;
const TAIL_BYTES: u64 = 128 << 10;
const LAST_LINES: usize = 20;
const LONGEST_LINE: usize = 500;

pub struct Recorder {
    containers: Arc<Log>,
    lifecycle: Arc<Log>,
    sources: Vec<Arc<Source>>,
    finishing: DropGuard,
    pumps: TaskTracker,
}

impl Recorder {
    pub(super) fn start(containers: Arc<Log>, lifecycle: Arc<Log>, sandbox: &Sandbox) -> io::Result<Self> {
        let (finishing, pumps, mut sources) = (CancellationToken::new(), TaskTracker::new(), Vec::new());
        for (output, container) in sandbox.outputs()?.into_iter().zip(&sandbox.spec().containers) {
            let (container, log) = (container.name.clone(), containers.clone());
            let source = Arc::new(Source { output, container, log, turn: Mutex::default() });
            sources.push(source.clone());
            let finishing = finishing.clone();
            pumps.spawn(async move {
                finishing.run_until_cancelled(source.flow()).await;
                source.drain();
            });
        }
        pumps.close();
        Ok(Self { containers, lifecycle, sources, finishing: finishing.drop_guard(), pumps })
    }

    /// Adds a line to the lifecycle log.
    pub fn tell(&self, event: impl Display) {
        self.lifecycle.tell(event);
    }

    /// For what did not come by the container's own stream.
    pub async fn print(&self, container: &str, text: &[u8]) {
        for chunk in text.chunks(CHUNK_BYTES) {
            pace(self.containers.append(container, chunk)).await;
        }
    }

    /// Logs at once what a paused sandbox has written.
    pub fn catch_up(&self) {
        self.sources.iter().for_each(|source| source.drain());
    }

    /// Logs what the sandbox has written so far, and no more.
    pub async fn finish(&self) {
        self.finishing.token().cancel();
        self.pumps.wait().await;
    }

    /// Finishes, and gives the crash the workload's last words.
    pub async fn explain(&self, mut crash: ActorCrash) -> ActorCrash {
        self.finish().await;
        self.tell(format_args!("crashed: {}", crash.message));
        let tail = Reader::new(self.containers.clone()).tail(TAIL_BYTES).unwrap_or_default().into_iter();
        let own = tail.filter(|line| crash.container.is_empty() || line.container == crash.container);
        let text: Vec<u8> = own.flat_map(|line| line.text).collect();
        let mut last_log_lines: Vec<_> = (String::from_utf8_lossy(&text).lines().rev().take(LAST_LINES))
            .map(|line| line[..line.floor_char_boundary(LONGEST_LINE)].to_owned())
            .collect();
        last_log_lines.reverse();
        // A microVM's console.
        last_log_lines.append(&mut crash.last_log_lines);
        ActorCrash { last_log_lines, ..crash }
    }
}

async fn pace(written: usize) {
    tokio::time::sleep(Duration::from_secs_f64(written as f64 / BYTES_PER_SECOND)).await;
}

/// One container's output, on its way to the log.
struct Source {
    output: pipe::Receiver,
    container: String,
    log: Arc<Log>,
    /// Held from a read to its append, which keeps the order.
    turn: Mutex<()>,
}

impl Source {
    async fn flow(&self) {
        while self.output.readable().await.is_ok() {
            pace(self.copy(|chunk| self.output.try_read(chunk)).unwrap_or_default()).await;
        }
    }

    /// Straight from the pipe, since the runtime may not have heard of its last bytes yet.
    fn drain(&self) {
        let copies = iter::from_fn(|| self.copy(|chunk| Ok(rustix::io::read(&self.output, chunk)?)).ok());
        copies.take(OUTPUT_BUFFER / CHUNK_BYTES + 1).for_each(drop);
    }

    /// The buffer lives for one read, so that an idle actor holds none.
    fn copy(&self, read: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> io::Result<usize> {
        let (_turn, mut chunk) = (self.turn.lock(), [0; CHUNK_BYTES]);
        read(&mut chunk).map(|length| self.log.append(&self.container, &chunk[..length]))
    }
}
