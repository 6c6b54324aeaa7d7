//! What every call works on.

use crate::commands::Commands;
use crate::container::Container;
use crate::threads::Threads;

pub struct Service {
    pub container: Container,
    pub commands: Commands,
    pub threads: Threads,
    /// Hears whether a command that nobody follows is running, whenever that changes.
    pub(crate) on_busy: Box<dyn Fn(bool) + Send + Sync>,
}

impl Service {
    /// It lasts as long as the process, whose children the commands are.
    pub fn start(container: Container, on_busy: impl Fn(bool) + Send + Sync + 'static) -> &'static Self {
        let (commands, threads) = Default::default();
        Box::leak(Box::new(Self { container, commands, threads, on_busy: Box::new(on_busy) }))
    }
}
