//! What the wrapper asks of the agent: a line of JSON each way, on a socket that only root can reach.
//! Every call may be repeated.

use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use futures::StreamExt;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;

use super::record::Restore;
use super::runsc::Runsc;

const SOCKET: &str = "agent.sock";
/// For an agent that is being restarted. The kubelet tries again after that.
const PATIENCE: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(100);
/// The kubelet has given up by then. What was fetched meanwhile stays in the cache.
const LONGEST_CALL: Duration = Duration::from_mins(5);

#[derive(Clone, Serialize, Deserialize)]
pub struct PodId {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Serialize, Deserialize)]
pub enum Call {
    /// The Pod is about to start for the first time. Only this is answered with a `Restore`.
    Begin { pod: PodId, runsc: Runsc },
    /// It fails unless the container has this image.
    CheckImage { sandbox: String, container: String, image: String },
    /// The Pod's record has changed. It returns once the Pod's condition has too.
    Publish { pod: PodId },
}

type Answer = Result<Option<Restore>, String>;
pub type Answerer<'a> = &'a dyn Fn(Call) -> LocalBoxFuture<'a, Result<Option<Restore>>>;

/// Blocks.
pub fn ask(data_dir: &Path, call: &Call) -> Result<Option<Restore>> {
    let once = || -> io::Result<Answer> {
        let (mut stream, mut answer) = (UnixStream::connect(data_dir.join(SOCKET))?, Vec::new());
        stream.set_read_timeout(Some(LONGEST_CALL))?;
        stream.write_all((serde_json::to_string(call)? + "\n").as_bytes())?;
        stream.read_to_end(&mut answer)?;
        Ok(serde_json::from_slice(&answer)?)
    };
    let began = Instant::now();
    loop {
        match once() {
            Ok(answer) => return answer.map_err(|cause| anyhow!(cause)),
            Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(PAUSE),
            Err(error) => bail!("this node's agent for Pod snapshots does not answer: {error}"),
        }
    }
}

pub fn listen(data_dir: &Path) -> Result<UnixListener> {
    let path = data_dir.join(SOCKET);
    let _ = std::fs::remove_file(&path);
    UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))
}

pub async fn serve(listener: UnixListener, answerer: Answerer<'_>) -> Infallible {
    let mut talks = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => talks.push(tokio::time::timeout(LONGEST_CALL, talk(stream, answerer))),
                Err(_) => tokio::time::sleep(PAUSE).await,
            },
            // The wrapper reports whatever went wrong.
            Some(_) = talks.next() => {}
        }
    }
}

async fn talk(stream: tokio::net::UnixStream, answerer: Answerer<'_>) -> io::Result<()> {
    let (mut stream, mut line) = (BufReader::new(stream), String::new());
    stream.read_line(&mut line).await?;
    let answer: Answer = answerer(serde_json::from_str(&line)?).await.map_err(|error| format!("{error:#}"));
    stream.write_all(&serde_json::to_vec(&answer)?).await
}
