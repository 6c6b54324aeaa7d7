//! The node's own `runsc`, as the agent reaches it from its container.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hibernal_sandbox::runsc::{TIMEOUT, check_fit, cpu_features};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::process::Command;
use tokio::sync::Mutex;

/// The agent shares the node's processes.
const NODE_ROOT: &str = "/proc/1/root";

/// As the wrapper found it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Runsc {
    /// On the node, with no link in it.
    pub binary: PathBuf,
    /// Its `--root`.
    root: String,
    /// Its `--overlay2`, unless that is the default.
    overlay: Option<String>,
    stamp: Stamp,
}

/// A file's size and time.
type Stamp = (u64, i64, i64);

#[derive(Clone)]
pub struct Build {
    pub digest: String,
    pub cpu_features: Vec<String>,
}

/// The last one that was examined.
#[derive(Default)]
pub struct Builds(Mutex<Option<(Runsc, Build)>>);

impl Runsc {
    pub fn new(binary: &Path, root: &str, overlay: Option<&str>) -> io::Result<Self> {
        let overlay = overlay.map(String::from);
        Ok(Self { binary: binary.canonicalize()?, root: root.into(), overlay, stamp: stamp(binary)? })
    }

    pub async fn is_paused(&self, sandbox: &str) -> Result<bool> {
        let state: Value = serde_json::from_slice(&self.output(&["state"], sandbox).await?)?;
        Ok(state["status"] == "paused")
    }

    pub async fn run(&self, words: &[&str], sandbox: &str) -> Result<()> {
        self.output(words, sandbox).await.map(drop)
    }

    async fn output(&self, words: &[&str], sandbox: &str) -> Result<Vec<u8>> {
        let (mut command, verb) = (Command::new(self.reached()), words[0]);
        command.arg(format!("--root={}", self.root)).args(words).arg(sandbox).env_clear();
        // Cut short, these two would leave runsc with a wrong idea of whether the sandbox is paused.
        command.kill_on_drop(!matches!(verb, "pause" | "resume"));
        let ended = tokio::time::timeout(TIMEOUT, command.output()).await;
        let ended = ended.with_context(|| format!("runsc {verb} did not finish"))?;
        let ended = ended.with_context(|| format!("cannot run {}", self.binary.display()))?;
        let said = String::from_utf8_lossy(&ended.stderr);
        let cause = said.lines().next().map_or_else(|| ended.status.to_string(), String::from);
        ensure!(ended.status.success(), "runsc {verb} failed: {cause:.1000}");
        Ok(ended.stdout)
    }

    fn reached(&self) -> PathBuf {
        Path::new(NODE_ROOT).join(self.binary.strip_prefix("/").unwrap_or(&self.binary))
    }
}

impl Builds {
    pub async fn examine(&self, runsc: &Runsc) -> Result<Build> {
        let (binary, name) = (runsc.reached(), runsc.binary.display());
        // With none, a checkpoint lacks the root's changes. With `all`, emptyDirs are not where they are read.
        if let Some(overlay) = runsc.overlay.as_ref().filter(|it| !it.starts_with("root:")) {
            bail!("runsc has overlay2={overlay}, and snapshots need its default, root:self");
        }
        let found = stamp(&binary).with_context(|| format!("cannot find the node's {name}"))?;
        ensure!(found == runsc.stamp, "{name} has been replaced since the Pod started");
        let mut last = self.0.lock().await;
        if let Some((_, build)) = last.as_ref().filter(|(known, _)| known == runsc) {
            return Ok(build.clone());
        }
        let examine = move || {
            check_fit(&binary)?;
            let digest = blake3::Hasher::new().update_reader(File::open(&binary)?)?.finalize().to_string();
            anyhow::Ok(Build { digest, cpu_features: cpu_features(&binary)? })
        };
        let build = hibernal_sandbox::blocking(examine).await?;
        *last = Some((runsc.clone(), build.clone()));
        Ok(build)
    }
}

fn stamp(file: &Path) -> io::Result<Stamp> {
    fs::metadata(file).map(|it| (it.len(), it.mtime(), it.mtime_nsec()))
}
