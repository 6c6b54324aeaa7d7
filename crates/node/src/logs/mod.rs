//! Each actor's logs, kept from its first wake until its deletion.

mod entry;
mod file;
mod recorder;

use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, io};

use futures::{StreamExt, TryStreamExt, stream};
use hibernal_api::hibernal::{LogBatch, LogLine, LogSource, StreamLogsRequest};
use hibernal_api::weak_map::WeakMap;
use hibernal_sandbox::Sandbox;
use tonic::codegen::BoxStream;

use self::file::{Log, Reader};
pub use self::recorder::Recorder;
use crate::errors::failed;

const CONTAINERS: (&str, u64) = ("containers", 4 << 20);
/// Apart, so that a chatty workload cannot push it out.
const LIFECYCLE: (&str, u64) = ("lifecycle", 64 << 10);
const EGRESS: (&str, u64) = ("egress", 4 << 20);

pub struct Logs {
    dir: PathBuf,
    /// Those that are being written or read, so that writers can wake followers.
    open: WeakMap<PathBuf, Log>,
}

impl Logs {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, open: WeakMap::default() }
    }

    pub fn record(&self, uid: &str, sandbox: &Sandbox) -> io::Result<Recorder> {
        hibernal_sandbox::create_private_dir(&self.dir.join(uid))?;
        Recorder::start(self.log(uid, CONTAINERS), self.log(uid, LIFECYCLE), sandbox)
    }

    /// It is lost for an actor that has never run here.
    pub fn tell(&self, uid: &str, event: &str) {
        self.log(uid, LIFECYCLE).tell(event);
    }

    /// Takes whole lines, once `record` has made the actor's directory.
    pub fn audit(&self, uid: &str) -> impl Fn(&str) + use<> {
        let log = self.log(uid, EGRESS);
        move |lines| _ = log.append("", lines.as_bytes())
    }

    /// A follower is sent one empty batch, once it has had the lines that were there already.
    pub fn stream(&self, uid: &str, request: StreamLogsRequest) -> BoxStream<LogBatch> {
        let kind = match request.source() {
            LogSource::Lifecycle => LIFECYCLE,
            LogSource::Egress => EGRESS,
            LogSource::Containers | LogSource::Unspecified => CONTAINERS,
        };
        let StreamLogsRequest { follow, container, tail, .. } = request;
        let is_wanted = move |line: &LogLine| {
            container.is_empty() || line.container.is_empty() || line.container == container
        };
        let mut reader = Reader::new(self.log(uid, kind));
        let batches = stream::once(hibernal_sandbox::blocking(move || {
            let last = tail.map(|count| reader.last(count as usize, &is_wanted)).transpose()?;
            let rest = stream::try_unfold(
                (reader, is_wanted, false),
                move |(mut reader, is_wanted, is_live)| async move {
                    while let Some(mut lines) = reader.next(is_live).await? {
                        lines.retain(&is_wanted);
                        if !lines.is_empty() {
                            return io::Result::Ok(Some((lines, (reader, is_wanted, is_live))));
                        }
                    }
                    Ok((follow && !is_live).then(|| (Vec::new(), (reader, is_wanted, true))))
                },
            );
            io::Result::Ok(stream::iter(last.into_iter().flatten().map(Ok)).chain(rest))
        }));
        Box::pin(batches.try_flatten().map_err(failed).map_ok(|lines| LogBatch { lines }))
    }

    pub fn remove(&self, uid: &str) {
        for kind in [CONTAINERS, LIFECYCLE, EGRESS] {
            self.log(uid, kind).close();
        }
        match fs::remove_dir_all(self.dir.join(uid)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!("cannot remove the logs of actor {uid}: {error}");
            }
            _ => {}
        }
    }

    fn log(&self, uid: &str, (name, file_bytes): (&str, u64)) -> Arc<Log> {
        let path = self.dir.join(uid).join(name).with_extension("log");
        self.open.get_or(path.clone(), || Log::new(path, file_bytes))
    }
}
