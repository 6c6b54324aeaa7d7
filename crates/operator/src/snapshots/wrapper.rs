//! What gVisor's shim for containerd runs in place of `runsc`. Nearly every call becomes `runsc` at once.
//!
//! When a Pod's sandbox is created, the agent says whether its `start` is to become a `restore`. gVisor then
//! takes each further `start` for a restore by itself, and runs nothing until the last container has come.
//! Meanwhile an init container only seems to run, and no signal can be delivered, so a `kill` or a failure
//! ends the whole sandbox. The kubelet then makes another.
//!
//! The shim can never remove a sandbox whose `start` failed. So a refusal fails the `create`, and a sandbox
//! that cannot be restored seems to start and then to die.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::calls::{Call, PodId, ask};
use super::record::{Record, Records, Restore, Start};
use super::runsc::Runsc;
use crate::pods::resources::text;

const NAME: &str = "hibernal-runsc";
/// Files in a bundle, which go when containerd removes that: the sandbox's, and an init container's.
const RESTORING: &str = "hibernal-restoring";
const SKIPPED: &str = "hibernal-skipped";
/// The shim names the Pod's cgroup in an annotation, so gVisor's check would refuse every new Pod.
/// `fit::spec_hash` takes its place.
const LENIENT: &str = "--restore-spec-validation=warning";

/// The shim writes each flag as one word.
struct Line {
    flags: Vec<String>,
    /// From the verb on.
    rest: Vec<String>,
}

/// One of a Pod's containers, or its sandbox.
struct Container<'a> {
    line: &'a Line,
    bundle: &'a Path,
    data_dir: PathBuf,
    records: Records,
    pod: PodId,
    sandbox: String,
    /// The sandbox has none.
    name: Option<String>,
}

/// Replaces it whole, since it may be running.
pub fn install(data_dir: &Path) -> io::Result<()> {
    let staged = data_dir.join(NAME).with_extension("new");
    fs::copy("/proc/self/exe", &staged)?;
    File::open(&staged)?.sync_data()?;
    fs::rename(staged, data_dir.join(NAME))
}

/// `None` unless this program was started by the wrapper's name.
pub fn run_if_wrapper() -> Option<ExitCode> {
    let mut words = env::args_os();
    Path::new(&words.next()?).file_name().filter(|name| *name == NAME)?;
    let line = Line::new(words);
    let Err(error) = run(&line) else { return Some(ExitCode::SUCCESS) };
    eprintln!("{error:#}");
    // The shim reports the last error in this log, and the kubelet puts that in an event.
    if let Some(mut log) = line.log().and_then(|it| File::options().append(true).create(true).open(it).ok()) {
        let _ = writeln!(log, "{}", json!({"level": "error", "msg": format!("{error:#}")}));
    }
    Some(ExitCode::FAILURE)
}

fn run(line: &Line) -> Result<()> {
    match (line.rest.first().map(String::as_str), line.log().and_then(Path::parent)) {
        (Some("wait"), Some(bundle)) if bundle.join(SKIPPED).exists() => {
            Ok(writeln!(io::stdout(), "{}", json!({"id": line.rest.last(), "exitStatus": 0}))?)
        }
        (Some("kill"), Some(bundle)) if bundle.join(SKIPPED).exists() => Ok(()),
        (Some(verb @ ("create" | "start" | "kill")), Some(bundle)) => {
            let Some(it) = Container::of(line, bundle)? else { return line.exec(&[]) };
            match (verb, &it.name, it.restoring_mark().exists()) {
                ("create", None, _) => it.create_sandbox(),
                ("start", None, true) => it.restore_sandbox().or_else(|_| it.end_sandbox()),
                ("start", Some(name), true) => it.join_restore(name).inspect_err(|_| drop(it.end_sandbox())),
                ("kill", _, true) => it.end_sandbox(),
                _ => line.exec(&[]),
            }
        }
        _ => line.exec(&[]),
    }
}

impl Line {
    fn new(words: impl Iterator<Item = OsString>) -> Self {
        let mut flags: Vec<String> = words.map(|word| word.to_string_lossy().into()).collect();
        let rest = flags.split_off(flags.iter().take_while(|word| word.starts_with('-')).count());
        Self { flags, rest }
    }

    fn flag(&self, prefix: &str) -> Option<&str> {
        self.flags.iter().find_map(|it| it.strip_prefix(prefix))
    }

    /// It is in the container's bundle.
    fn log(&self) -> Option<&Path> {
        self.flag("--log=").map(Path::new)
    }

    fn command(&self) -> Command {
        let mut command = Command::new("runsc");
        command.args(&self.flags);
        command
    }

    fn exec(&self, more_flags: &[&str]) -> Result<()> {
        Err(self.command().args(more_flags).args(&self.rest).exec())
            .context("cannot run the runsc on containerd's PATH")
    }

    fn run(&self, words: &[impl AsRef<std::ffi::OsStr>]) -> Result<()> {
        let status = self.command().args(words).status().context("cannot run runsc")?;
        if !status.success() {
            let cause = self.log().and_then(hibernal_sandbox::runsc::last_error);
            bail!("runsc failed: {}", cause.unwrap_or_else(|| status.to_string()));
        }
        Ok(())
    }

    fn runsc(&self) -> Result<Runsc> {
        let path = env::var_os("PATH").unwrap_or_default();
        let binary = env::split_paths(&path).map(|dir| dir.join("runsc")).find(|it| it.is_file());
        let binary = binary.context("there is no runsc on containerd's PATH")?;
        let root = self.flag("--root=").context("the shim gave no --root")?;
        Ok(Runsc::new(&binary, root, self.flag("--overlay2="))?)
    }
}

impl<'a> Container<'a> {
    /// `None` for one that is not Kubernetes'.
    fn of(line: &'a Line, bundle: &'a Path) -> Result<Option<Self>> {
        let Ok(spec) = fs::read(bundle.join("config.json")) else { return Ok(None) };
        let spec: Value = serde_json::from_slice(&spec)?;
        let noted = |key| spec["annotations"][format!("io.kubernetes.cri.{key}")].as_str().map(String::from);
        let needed = |key| noted(key).with_context(|| format!("containerd gave no {key}; use 1.7 or later"));
        let Some(sandbox) = noted("sandbox-id") else { return Ok(None) };
        let pod = PodId {
            namespace: needed("sandbox-namespace")?,
            name: needed("sandbox-name")?,
            uid: needed("sandbox-uid")?,
        };
        let name = (needed("container-type")? != "sandbox").then(|| needed("container-name")).transpose()?;
        let data_dir = env::current_exe()?.with_file_name("");
        Ok(Some(Self { line, bundle, records: Records::within(&data_dir), data_dir, pod, sandbox, name }))
    }

    fn restoring_mark(&self) -> PathBuf {
        self.bundle.with_file_name(&self.sandbox).join(RESTORING)
    }

    fn create_sandbox(&self) -> Result<()> {
        let runsc = self.line.runsc()?;
        let ask_agent = |trouble| {
            self.records.remove(&self.pod.uid);
            let restore = ask(&self.data_dir, &Call::Begin { pod: self.pod.clone(), runsc: runsc.clone() })?;
            anyhow::Ok(restore.map_or(Start::Cold, |it| Start::Restoring(Restore { trouble, ..it })))
        };
        let start = match self.records.read(&self.pod.uid)?.map(|it| it.start) {
            None => ask_agent(None)?,
            Some(Start::Restoring(earlier)) => ask_agent(earlier.trouble)?,
            // A Pod that has run is not put back in time, since its volumes have moved on.
            Some(Start::Cold) => Start::Cold,
            Some(Start::Restored { snapshot } | Start::Restarted { snapshot }) => {
                Start::Restarted { snapshot }
            }
        };
        let is_restoring = matches!(start, Start::Restoring(_));
        self.note(runsc, start)?;
        if !is_restoring {
            return self.line.exec(&[]);
        }
        File::create(self.restoring_mark())?;
        self.line.exec(&[LENIENT])
    }

    fn restore_sandbox(&self) -> Result<()> {
        let (runsc, restore) = self.under_way()?;
        let image = format!("--image-path={}", restore.image.display());
        let outcome = self.line.run(&["restore", "--detach", &image, &self.sandbox]);
        self.conclude(runsc, restore, outcome)
    }

    fn join_restore(&self, name: &String) -> Result<()> {
        let (runsc, mut restore) = self.under_way()?;
        if restore.finished.contains(name) {
            return Ok(fs::write(self.bundle.join(SKIPPED), "")?);
        }
        let mut start = || {
            let image = restore.awaited.remove(name).context("it is not in the snapshot")?;
            let container = self.line.rest.last().cloned().unwrap_or_default();
            ask(&self.data_dir, &Call::CheckImage { sandbox: self.sandbox.clone(), container, image })?;
            self.line.run(&self.line.rest)
        };
        let outcome = start().with_context(|| format!("container {name}"));
        self.conclude(runsc, restore, outcome)
    }

    fn under_way(&self) -> Result<(Runsc, Restore)> {
        match self.records.read(&self.pod.uid)? {
            Some(Record { runsc, start: Start::Restoring(restore), .. }) => Ok((runsc, restore)),
            _ => bail!("the Pod was deleted while it was being restored"),
        }
    }

    /// It returns after the agent has, so that no Pod is Ready before it is marked as restored.
    fn conclude(&self, runsc: Runsc, mut restore: Restore, outcome: Result<()>) -> Result<()> {
        if let Err(error) = &outcome {
            restore.trouble = Some(format!("{error:#}"));
        }
        if outcome.is_ok() && restore.awaited.is_empty() {
            self.note(runsc, Start::Restored { snapshot: restore.snapshot })?;
            fs::remove_file(self.restoring_mark())?;
        } else {
            self.note(runsc, Start::Restoring(restore))?;
        }
        // An agent that is away reads the record when it is back.
        let _ = ask(&self.data_dir, &Call::Publish { pod: self.pod.clone() });
        outcome
    }

    fn note(&self, runsc: Runsc, start: Start) -> Result<()> {
        self.records.write(&self.pod.uid, &Record { sandbox: self.sandbox.clone(), runsc, start })
    }

    fn end_sandbox(&self) -> Result<()> {
        let state = self.line.command().args(["state", &self.sandbox]).output()?;
        let state: Value = serde_json::from_slice(&state.stdout).unwrap_or_default();
        let pid = state["pid"].as_u64().filter(|_| text(&state["status"]) != "stopped");
        match pid.and_then(|it| Pid::from_raw(it.try_into().ok()?)).map(|it| kill_process(it, Signal::KILL)) {
            None | Some(Ok(()) | Err(rustix::io::Errno::SRCH)) => Ok(()),
            Some(Err(error)) => Err(error).context("cannot end the sandbox"),
        }
    }
}
