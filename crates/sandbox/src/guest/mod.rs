//! The node's end of the three FIFOs that are a guest's standard streams.

mod calls;
mod listener;
mod speaker;

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use hibernal_guest::{Incarnation, Report, Request};
use rustix::fs::{CWD, Mode};
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::calls::Calls;
pub use self::calls::{CallFailure, CallInput, Replies};
use self::speaker::Speaker;

const REQUESTS: &str = "requests";
const STATUSES: &str = "statuses";
const OUTPUT: &str = "output";
/// A workload can log this much while the node is down; then its writes wait.
pub const OUTPUT_BUFFER: usize = 1 << 20;

pub(crate) struct Guest {
    dir: PathBuf,
    speaker: Speaker,
    pub(crate) calls: Arc<Calls>,
    /// An old guest does not, and its reports have no token.
    takes_calls: bool,
    token: AtomicU64,
    is_hushed: AtomicBool,
    /// `None` until the guest first speaks. The channel closes if it talks nonsense.
    report: watch::Receiver<Option<Report>>,
    /// Holds what the workload wrote last, even after the sandbox has died.
    _output: File,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Guest {
    pub(crate) fn create(dir: &Path, takes_calls: bool) -> io::Result<Self> {
        for name in [REQUESTS, STATUSES, OUTPUT] {
            rustix::fs::mkfifoat(CWD, dir.join(name), Mode::RUSR | Mode::WUSR)?;
        }
        // Any user in the container may reopen it as /dev/stdout.
        fs::set_permissions(dir.join(OUTPUT), Permissions::from_mode(0o622))?;
        Self::open(dir, takes_calls, None)
    }

    /// The last node may have been killed halfway through a frame, in either direction.
    pub(crate) fn adopt(dir: &Path, takes_calls: bool) -> io::Result<Self> {
        let token = fastrand::u64(1..);
        let guest = Self::open(dir, takes_calls, takes_calls.then_some(token))?;
        if takes_calls {
            guest.speaker.pad();
        }
        guest.send(&Request::Greet { token, incarnation: None });
        Ok(guest)
    }

    fn open(dir: &Path, takes_calls: bool, first_token: Option<u64>) -> io::Result<Self> {
        let open = |name| {
            // A host may cap pipe sizes lower; the default size works too.
            open_both_ways(&dir.join(name))
                .inspect(|fifo| _ = rustix::pipe::fcntl_setpipe_size(fifo, OUTPUT_BUFFER))
        };
        let (speaker, speaking) = Speaker::new(pipe::Sender::from_file(open(REQUESTS)?)?);
        let (statuses, calls) = (pipe::Receiver::from_file(open(STATUSES)?)?, Calls::new(speaker.clone()));
        let (publish, report) = watch::channel(None);
        let listening = listener::listen(statuses, first_token, publish, calls.clone());
        Ok(Self {
            dir: dir.to_owned(),
            speaker,
            calls,
            takes_calls,
            token: AtomicU64::new(0),
            is_hushed: AtomicBool::new(false),
            report,
            _output: open(OUTPUT)?,
            _tasks: [tokio::spawn(speaking), tokio::spawn(listening)].map(AbortOnDropHandle::new),
        })
    }

    /// Gives the FIFOs to the `runsc` command that passes its streams on to this container.
    pub(crate) fn connect(&self, command: &mut Command) -> io::Result<()> {
        let open = |name| open_both_ways(&self.dir.join(name));
        command.stdin(open(REQUESTS)?).stdout(open(OUTPUT)?).stderr(open(STATUSES)?);
        Ok(())
    }

    /// For a runtime that opens them itself.
    pub(crate) fn fifos(&self) -> [PathBuf; 3] {
        [REQUESTS, OUTPUT, STATUSES].map(|name| self.dir.join(name))
    }

    pub(crate) fn send(&self, request: &Request) {
        self.is_hushed.store(matches!(request, Request::Hush { .. }), Ordering::Relaxed);
        self.speaker.request(request);
    }

    pub(crate) fn unhush(&self) {
        if self.is_hushed.load(Ordering::Relaxed) {
            self.send(&Request::Report);
        }
    }

    pub(crate) fn greet(&self, incarnation: Incarnation) {
        self.calls.hang_up();
        self.send(&Request::Greet { token: self.new_token(), incarnation: Some(incarnation) });
    }

    /// Waits for the answer to the last greeting.
    pub(crate) async fn greeted(&self) -> Option<Report> {
        let token = self.token.load(Ordering::Relaxed);
        self.until(|report| report.token == token || !self.takes_calls).await
    }

    /// Waits until no frame is under way. None is sent, either way, until the next request.
    pub(crate) async fn hush(&self) -> anyhow::Result<()> {
        let (mut reports, token) = (self.report.clone(), self.new_token());
        reports.mark_unchanged();
        self.send(&Request::Hush { token });
        reports.changed().await?;
        reports.wait_for(|it| it.as_ref().is_some_and(|it| it.token == token) || !self.takes_calls).await?;
        Ok(())
    }

    /// The first report that `wanted` accepts, or `None` if the guest has broken the protocol.
    pub(crate) async fn until(&self, wanted: impl Fn(&Report) -> bool) -> Option<Report> {
        self.report.clone().wait_for(|report| report.as_ref().is_some_and(&wanted)).await.ok()?.clone()
    }

    pub(crate) fn read<T: Default>(&self, read: impl FnOnce(&Report) -> T) -> T {
        self.report.borrow().as_ref().map(read).unwrap_or_default()
    }

    pub(crate) fn output(&self) -> io::Result<pipe::Receiver> {
        pipe::Receiver::from_file(open_both_ways(&self.dir.join(OUTPUT))?)
    }

    /// At random, since a restored guest still has the last one that it heard.
    fn new_token(&self) -> u64 {
        let token = fastrand::u64(1..);
        self.token.store(token, Ordering::Relaxed);
        token
    }
}

/// Opened so, a FIFO neither blocks on open nor breaks when its other user goes away.
fn open_both_ways(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}
