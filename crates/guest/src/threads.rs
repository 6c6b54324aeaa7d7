//! Threads that wait for more work, which is quicker than a new one, and works when no process can be made.

use std::collections::VecDeque;
use std::{io, thread};

use crate::sync::Monitor;

const MOST_IDLE: usize = 2;
const STACK_BYTES: usize = 256 << 10;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Threads(Monitor<Queue>);

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    idle: usize,
}

impl Threads {
    pub fn run(&'static self, job: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let unclaimed = self.0.change(|queue| {
            if queue.idle > queue.jobs.len() {
                queue.jobs.push_back(Box::new(job));
                return None;
            }
            Some(job)
        });
        let Some(job) = unclaimed else { return Ok(()) };
        let work = move || {
            job();
            while let Some(job) = self.next() {
                job();
            }
        };
        thread::Builder::new().stack_size(STACK_BYTES).spawn(work).map(drop)
    }

    fn next(&self) -> Option<Job> {
        let mut queue = self.0.lock();
        if queue.idle >= MOST_IDLE {
            return None;
        }
        queue.idle += 1;
        drop(queue);
        let mut queue = self.0.until(|queue| !queue.jobs.is_empty());
        queue.idle -= 1;
        queue.jobs.pop_front()
    }
}
