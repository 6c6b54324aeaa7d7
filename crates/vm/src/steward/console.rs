//! Keeping the last of what the guest's kernel and the monitor have printed.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use hibernal_vm::{CONSOLE, CONSOLE_TAIL};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};

const TAIL_BYTES: usize = 16 << 10;

pub struct Console {
    fifo: OwnedFd,
    tail: Vec<u8>,
    file: File,
}

impl Console {
    pub fn open() -> io::Result<Self> {
        let fifo = rustix::fs::open(CONSOLE, OFlags::RDONLY | OFlags::NONBLOCK, Mode::empty())?;
        Ok(Self { fifo, tail: Vec::new(), file: File::create(CONSOLE_TAIL)? })
    }

    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(&self.fifo, PollFlags::IN)
    }

    /// `false` once the monitor has come and gone, and all that it printed is kept.
    pub fn read(&mut self) -> io::Result<bool> {
        // Only `poll` tells a FIFO whose writer has gone from one that has had none.
        if poll(&mut [self.interest()], Some(&Timespec::default()))? == 0 {
            return Ok(true);
        }
        self.tail.reserve(TAIL_BYTES);
        let length = rustix::io::read(&self.fifo, rustix::buffer::spare_capacity(&mut self.tail))?;
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        self.file.write_all_at(&self.tail, 0)?;
        Ok(length > 0)
    }
}
