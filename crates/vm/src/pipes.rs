//! Carrying the guests' standard streams over the link, so that a full one holds up nothing else.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use crate::link::Link;

const CHUNK_BYTES: usize = 64 << 10;
/// For each pipe: how many chunks may have been sent and not taken.
const WINDOW: usize = 4;

/// Each source feeds the peer's sink of the same number.
#[derive(Default)]
pub struct Pipes {
    sources: Vec<Source>,
    sinks: Vec<Sink>,
}

struct Source {
    /// `None` once it has ended.
    pipe: Option<OwnedFd>,
    untaken: usize,
}

struct Sink {
    pipe: OwnedFd,
    chunks: VecDeque<Vec<u8>>,
}

impl Pipes {
    /// It must not block.
    pub fn add_source(&mut self, pipe: OwnedFd) {
        self.sources.push(Source { pipe: Some(pipe), untaken: 0 });
    }

    /// Nor must this.
    pub fn add_sink(&mut self, pipe: OwnedFd) {
        self.sinks.push(Sink { pipe, chunks: VecDeque::new() });
    }

    /// What was sent to the last peer will never be taken.
    pub fn change_peer(&mut self) {
        self.sources.iter_mut().for_each(|source| source.untaken = 0);
    }

    pub fn receive(&mut self, number: u8, chunk: Vec<u8>) -> Result<()> {
        let sink = self.sinks.get_mut(usize::from(number)).context("data came for no pipe")?;
        ensure!(
            sink.chunks.len() < WINDOW && chunk.len() <= CHUNK_BYTES,
            "more data came than a pipe allows"
        );
        sink.chunks.push_back(chunk);
        Ok(())
    }

    pub fn taken(&mut self, number: u8) {
        if let Some(source) = self.sources.get_mut(usize::from(number)) {
            source.untaken = source.untaken.saturating_sub(1);
        }
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sources = self.sources.iter().filter(|it| it.untaken < WINDOW).flat_map(|it| &it.pipe);
        let sinks = self.sinks.iter().filter(|it| !it.chunks.is_empty());
        (sources.map(|pipe| PollFd::new(pipe, PollFlags::IN)))
            .chain(sinks.map(|sink| PollFd::new(&sink.pipe, PollFlags::OUT)))
    }

    /// Moves what can move, in the order in which the pipes were added.
    pub fn pump(&mut self, link: &mut Link) {
        for (number, sink) in (0..).zip(&mut self.sinks) {
            while let Some(chunk) = sink.chunks.front_mut() {
                match rustix::io::write(&sink.pipe, chunk) {
                    Err(Errno::AGAIN | Errno::INTR) => break,
                    Ok(written) if written < chunk.len() => drop(chunk.drain(..written)),
                    _ => {
                        sink.chunks.pop_front();
                        link.send_taken(number);
                    }
                }
            }
        }
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        for (number, source) in (0..).zip(&mut self.sources) {
            let Some(pipe) = source.pipe.as_ref().filter(|_| source.untaken < WINDOW) else { continue };
            chunk.clear();
            match rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut chunk)) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                Ok(0) | Err(_) => source.pipe = None,
                Ok(_) => {
                    source.untaken += 1;
                    link.send_data(number, &chunk);
                }
            }
        }
    }
}
