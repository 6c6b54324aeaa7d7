//! An actor's logs, which lie on the nodes that it has run on.
//!
//! A task for each node relays its lines, and an empty batch once it has caught up. Those before that
//! are merged by time; a follower gets the rest as they come.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use futures::stream::SelectAll;
use hibernal_api::hibernal::{LogBatch, LogLine, LogSource, StreamLogsRequest};
use hibernal_api::node::ActorId;
use hibernal_store::ActorRecord;
use prost::Message;
use prost_types::Timestamp;
use tokio::sync::mpsc;
use tokio::time::{interval, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::codegen::BoxStream;
use tonic::{Code, Status};

use crate::errors::{self, Result};
use crate::fleet::BUILT_IN;
use crate::{Control, lifecycle};

const BATCH_BYTES: usize = 256 << 10;
/// Several times what one node keeps.
const MOST_TAIL_BYTES: usize = 32 << 20;
/// For each batch of the lines that a node has already.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often a follower looks for a move, and tries a node again.
const PERIOD: Duration = Duration::from_millis(500);

type Sender = mpsc::Sender<Result<LogBatch>>;
type Batches = ReceiverStream<Result<LogBatch>>;

impl Control {
    pub(crate) async fn stream_logs(
        self: &Arc<Self>,
        request: StreamLogsRequest,
    ) -> Result<BoxStream<LogBatch>> {
        let actor: ActorRecord = self.addressed(&request.actor.clone().unwrap_or_default()).await?;
        let containers = self.template(&actor.template_uid).await?.template.containers;
        let names: Vec<_> = containers.into_iter().map(|container| container.name).collect();
        if !request.container.is_empty() && !names.contains(&request.container) {
            let (given, names) = (request.container, names.join(", "));
            return Err(Status::invalid_argument(format!(
                "container: there is no {given:?}; it has {names}"
            )));
        }
        let reading = Reading { control: self.clone(), actor: lifecycle::id(&actor)?, request };
        let workers = if self.fleet.own().is_some() { vec![BUILT_IN.into()] } else { actor.visited };
        Ok(Box::pin(in_background(|out| async move {
            let read = reading.control.stopping.run_until_cancelled(reading.all(workers, &out)).await;
            read.unwrap_or_else(|| Err(errors::stopping()))
        })))
    }
}

/// What `work` sends, and then its error. It is dropped when its reader is.
fn in_background<F>(work: impl FnOnce(Sender) -> F) -> Batches
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (out, batches) = mpsc::channel(1);
    let work = work(out.clone());
    tokio::spawn(async move {
        tokio::select! {
            () = out.closed() => {}
            outcome = work => {
                if let Err(error) = outcome {
                    let _ = out.send(Err(error)).await;
                }
            }
        }
    });
    ReceiverStream::new(batches)
}

async fn send(out: &Sender, lines: Vec<LogLine>) {
    let _ = out.send(Ok(LogBatch { lines })).await;
}

#[derive(Clone)]
struct Reading {
    control: Arc<Control>,
    actor: ActorId,
    request: StreamLogsRequest,
}

impl Reading {
    async fn all(&self, mut workers: Vec<String>, out: &Sender) -> Result<()> {
        let mut nodes: Vec<_> = workers.iter().map(|worker| self.node(worker, self.request.tail)).collect();
        merge(&mut nodes, self.request.tail, out).await?;
        if !self.request.follow {
            return Ok(());
        }
        let (mut nodes, mut ticks) = (SelectAll::from_iter(nodes), interval(PERIOD));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(batch) = nodes.next() => match batch?.lines {
                    lines if lines.is_empty() => {}
                    lines => send(out, lines).await,
                },
                _ = ticks.tick() => match self.control.store.actor(&self.actor.uid).await {
                    Ok(Some(actor)) => {
                        for worker in actor.visited {
                            if !workers.contains(&worker) {
                                nodes.push(self.node(&worker, None));
                                workers.push(worker);
                            }
                        }
                    }
                    Ok(None) => return finish(nodes, out).await,
                    // The nodes that are known can be followed without the database.
                    Err(_) => {}
                },
            }
        }
    }

    fn node(&self, worker: &str, tail: Option<i32>) -> Batches {
        let reading = Self { request: StreamLogsRequest { tail, ..self.request.clone() }, ..self.clone() };
        let relay = Relay {
            reading,
            worker: worker.into(),
            sent: Mark::default(),
            has_caught_up: false,
            is_away: false,
        };
        in_background(|out| relay.run(out))
    }
}

/// The last lines of an actor that has been deleted. A node that was not told of that never ends its log.
async fn finish(mut nodes: SelectAll<Batches>, out: &Sender) -> Result<()> {
    while let Ok(Some(batch)) = timeout(PERIOD, nodes.next()).await {
        send(out, batch?.lines).await;
    }
    Ok(())
}

/// Sends in order of time what each has before its first empty batch.
async fn merge(nodes: &mut [Batches], tail: Option<i32>, out: &Sender) -> Result<()> {
    let mut open: Vec<_> = nodes.iter_mut().map(|node| (node, VecDeque::new())).collect();
    let mut held = Held::default();
    loop {
        for (node, lines) in open.iter_mut().filter(|(_, lines)| lines.is_empty()) {
            lines.extend(node.next().await.transpose()?.unwrap_or_default().lines);
        }
        open.retain(|(_, lines)| !lines.is_empty());
        let earliest = open.iter_mut().map(|(_, lines)| lines).min_by_key(|lines| time_of(&lines[0]));
        let Some(line) = earliest.and_then(VecDeque::pop_front) else { break };
        held.push(line);
        match tail {
            Some(count) => held.keep_last(count as usize),
            None if held.bytes >= BATCH_BYTES => send(out, held.take_batch()).await,
            None => {}
        }
    }
    while !held.pieces.is_empty() {
        send(out, held.take_batch()).await;
    }
    Ok(())
}

/// A line may have been written, and so be kept, in pieces.
#[derive(Default)]
struct Held {
    pieces: VecDeque<LogLine>,
    bytes: usize,
    line_ends: usize,
}

impl Held {
    fn push(&mut self, piece: LogLine) {
        self.bytes += piece.encoded_len();
        self.line_ends += usize::from(ends_line(&piece));
        self.pieces.push_back(piece);
    }

    fn pop(&mut self) -> Option<LogLine> {
        let piece = self.pieces.pop_front()?;
        self.bytes -= piece.encoded_len();
        self.line_ends -= usize::from(ends_line(&piece));
        Some(piece)
    }

    fn keep_last(&mut self, lines: usize) {
        while let Some(last) = self.pieces.back()
            && (self.line_ends + usize::from(!ends_line(last)) > lines || self.bytes > MOST_TAIL_BYTES)
        {
            self.pop();
        }
    }

    fn take_batch(&mut self) -> Vec<LogLine> {
        let before = self.bytes;
        std::iter::from_fn(|| if before - self.bytes < BATCH_BYTES { self.pop() } else { None }).collect()
    }
}

fn ends_line(piece: &LogLine) -> bool {
    piece.text.ends_with(b"\n")
}

fn time_of(line: &LogLine) -> (i64, i32) {
    line.time.map_or((0, 0), |time| (time.seconds, time.nanos))
}

/// A place in one node's log: a time, and how many of the lines of that time come before it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Mark((i64, i32), usize);

impl Mark {
    fn after(self, line: &LogLine) -> Self {
        Self(time_of(line), if time_of(line) == self.0 { self.1 + 1 } else { 1 })
    }
}

struct Relay {
    reading: Reading,
    worker: String,
    sent: Mark,
    has_caught_up: bool,
    is_away: bool,
}

impl Relay {
    async fn run(mut self, out: Sender) -> Result<()> {
        let began = Timestamp::from(SystemTime::now());
        loop {
            let Err(error) = self.pass_on(&out).await else { return Ok(()) };
            let source = self.reading.request.source();
            if self.is_removed().await {
                if source == LogSource::Lifecycle {
                    self.remark("has been removed, and its part of the logs with it", &out).await;
                }
                return Ok(());
            }
            if error.code() != Code::Unavailable {
                return Err(error);
            }
            if !std::mem::replace(&mut self.is_away, true) && source != LogSource::Egress {
                self.remark("is out of reach, and so is its part of this log", &out).await;
            }
            if !self.reading.request.follow {
                return Ok(());
            }
            self.note_caught_up(&out).await;
            if self.reading.request.tail.take().is_some() && self.sent == Mark::default() {
                self.sent = Mark((began.seconds, began.nanos), 0);
            }
            sleep(PERIOD).await;
        }
    }

    /// Each try reads from the start, and passes over what earlier ones sent.
    async fn pass_on(&mut self, out: &Sender) -> Result<()> {
        let Reading { control, actor, request } = &self.reading;
        let silent = |_| Status::unavailable("it does not answer");
        let node = control.node_at(&self.worker, 0).await?;
        let mut batches = timeout(PATIENCE, node.logs(actor, request.clone())).await.map_err(silent)??;
        let (mut read, mut is_new) = (Mark::default(), false);
        loop {
            let patience = if self.has_caught_up { PERIOD } else { PATIENCE };
            let batch = match timeout(patience, batches.next()).await {
                Ok(Some(batch)) => batch,
                Ok(None) => return Ok(()),
                // A node that has left waits for its calls to end.
                Err(_) if self.has_caught_up && !self.is_removed().await => continue,
                Err(elapsed) => return Err(silent(elapsed)),
            };
            let mut lines = batch?.lines;
            self.is_away = false;
            if lines.is_empty() {
                self.note_caught_up(out).await;
            }
            lines.retain(|line| {
                read = read.after(line);
                is_new |= read > self.sent;
                is_new
            });
            if !lines.is_empty() {
                self.sent = read;
                send(out, lines).await;
            }
        }
    }

    async fn is_removed(&self) -> bool {
        matches!(self.reading.control.member(&self.worker).await, Ok(None))
    }

    async fn note_caught_up(&mut self, out: &Sender) {
        if !std::mem::replace(&mut self.has_caught_up, true) {
            send(out, Vec::new()).await;
        }
    }

    async fn remark(&self, what: &str, out: &Sender) {
        let text = format!("worker {} {what}\n", self.worker).into();
        send(out, vec![LogLine { time: Some(SystemTime::now().into()), text, ..Default::default() }]).await;
    }
}
