//! The node's end of the three FIFOs that are a guest's standard streams.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use futures::StreamExt;
use hibernal_guest::{Request, Status};
use rustix::fs::{CWD, Mode};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::task::AbortOnDropHandle;

const REQUESTS: &str = "requests";
const STATUSES: &str = "statuses";
const OUTPUT: &str = "output";
const LONGEST_STATUS: usize = 16 << 10;
/// A workload can log this much while the node is down; then its writes wait.
pub const OUTPUT_BUFFER: usize = 1 << 20;

pub(crate) struct Guest {
    dir: PathBuf,
    requests: tokio::sync::Mutex<pipe::Sender>,
    /// `None` until the guest first speaks. The channel closes if it talks nonsense.
    status: watch::Receiver<Option<Status>>,
    /// Holds what the workload wrote last, even after the sandbox has died.
    _output: File,
    _listener: AbortOnDropHandle<()>,
}

impl Guest {
    pub(crate) fn create(dir: &Path) -> io::Result<Self> {
        for name in [REQUESTS, STATUSES, OUTPUT] {
            rustix::fs::mkfifoat(CWD, dir.join(name), Mode::RUSR | Mode::WUSR)?;
        }
        // Any user in the container may reopen it as /dev/stdout.
        fs::set_permissions(dir.join(OUTPUT), Permissions::from_mode(0o622))?;
        Self::open(dir)
    }

    pub(crate) fn open(dir: &Path) -> io::Result<Self> {
        let output = open_both_ways(&dir.join(OUTPUT))?;
        // A host may cap pipe sizes lower; the default size works too.
        let _ = rustix::pipe::fcntl_setpipe_size(&output, OUTPUT_BUFFER);
        let requests = pipe::Sender::from_file(open_both_ways(&dir.join(REQUESTS))?)?;
        let statuses = pipe::Receiver::from_file(open_both_ways(&dir.join(STATUSES))?)?;
        let (publish, status) = watch::channel(None);
        let listener = AbortOnDropHandle::new(tokio::spawn(listen(statuses, publish)));
        Ok(Self {
            dir: dir.to_owned(),
            requests: requests.into(),
            status,
            _output: output,
            _listener: listener,
        })
    }

    /// Gives the FIFOs to the `runsc` command that passes its streams on to this container.
    pub(crate) fn connect(&self, command: &mut Command) -> io::Result<()> {
        let open = |name| open_both_ways(&self.dir.join(name));
        command.stdin(open(REQUESTS)?).stdout(open(OUTPUT)?).stderr(open(STATUSES)?);
        Ok(())
    }

    pub(crate) async fn send(&self, request: &Request) -> io::Result<()> {
        let line = serde_json::to_string(request)? + "\n";
        self.requests.lock().await.write_all(line.as_bytes()).await
    }

    /// Waits for an answer to a new request.
    pub(crate) async fn ping(&self) -> anyhow::Result<()> {
        let mut status = self.status.clone();
        status.mark_unchanged();
        self.send(&Request::Report).await?;
        Ok(status.changed().await?)
    }

    /// The first status that `wanted` accepts, or `None` if the guest has broken the protocol.
    pub(crate) async fn until(&self, wanted: impl Fn(&Status) -> bool) -> Option<Status> {
        self.status.clone().wait_for(|status| status.as_ref().is_some_and(&wanted)).await.ok()?.clone()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.status.borrow().as_ref().is_some_and(Status::is_over)
    }

    pub(crate) fn output(&self) -> io::Result<pipe::Receiver> {
        pipe::Receiver::from_file(open_both_ways(&self.dir.join(OUTPUT))?)
    }
}

/// Opened so, a FIFO neither blocks on open nor breaks when its other user goes away.
fn open_both_ways(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

async fn listen(statuses: pipe::Receiver, publish: watch::Sender<Option<Status>>) {
    let mut lines = FramedRead::new(statuses, LinesCodec::new_with_max_length(LONGEST_STATUS));
    while let Some(Ok(line)) = lines.next().await {
        // `runsc` shares this stream, and prints its errors on it.
        if let Ok(status) = serde_json::from_str(&line) {
            publish.send_replace(Some(status));
        }
        // A guest that has been taken over cannot keep the node busy.
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
