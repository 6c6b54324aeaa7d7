//! `runsc`, through its command line only: its control socket changes between releases.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hibernal_kernel::namespace::on_scratch_thread;

pub const FLAGS: [&str; 5] = [
    // The root is a host overlay, so that its changes are plain files.
    "--overlay2=none",
    "--allow-suid",
    // Leaves raw sockets to the NET_RAW capability, which `runsc` would otherwise drop unasked.
    "--net-raw",
    "--host-settings=ignore",
    // Sending from the caller's goroutine saves a wake-up for each packet.
    "--qdisc=none",
];

/// Long enough to write out many GiB of memory to a slow disk.
pub const TIMEOUT: Duration = Duration::from_secs(480);
const CHECKPOINT_FILES: [&str; 3] = ["checkpoint.img", "pages_meta.img", "pages.img"];

/// Runs commands against one sandbox.
#[derive(Clone)]
pub(crate) struct Runsc {
    pub(crate) binary: PathBuf,
    pub(crate) dir: PathBuf,
}

impl Runsc {
    pub(crate) fn command(&self, verb: &str) -> Command {
        let mut command = Command::new(&self.binary);
        // A socket's path is limited to 108 bytes, and the data directory's is not.
        command.current_dir(&self.dir).arg("--root=/proc/self/cwd/runsc").args(FLAGS);
        command.args(["--log=/proc/self/cwd/runsc.log", "--log-format=json", verb]);
        command.env_clear().stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        // Ctrl-C at the server's terminal must not reach a checkpoint or a sandbox.
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command
    }

    pub(crate) async fn run(&self, command: Command) -> Result<()> {
        let verb = command.get_args().map(|arg| arg.to_string_lossy()).find(|arg| !arg.starts_with('-'));
        let verb = verb.unwrap_or_default().into_owned();
        let mut child = spawn(command, &verb).with_context(|| format!("starting runsc {verb}"))?;
        let status = tokio::time::timeout(TIMEOUT, child.wait()).await;
        let status = status.with_context(|| format!("runsc {verb} did not finish"))??;
        if !status.success() {
            let cause = last_error(&self.dir.join("runsc.log"));
            bail!("runsc {verb} failed: {}", cause.unwrap_or_else(|| status.to_string()));
        }
        Ok(())
    }
}

/// Where there is `membarrier`, each `runsc` first registers for it, and so sleeps through a grace period of
/// the kernel's: most of a short command's time. Only gVisor's kernel uses the call, and `create` starts that.
fn spawn(command: Command, verb: &str) -> io::Result<tokio::process::Child> {
    let runtime = tokio::runtime::Handle::current();
    on_scratch_thread(|thread| {
        if verb != "create" {
            thread.hide_membarrier()?;
        }
        let _entered = runtime.enter();
        tokio::process::Command::from(command).kill_on_drop(true).spawn()
    })
}

/// From a log in JSON.
pub fn last_error(log: &Path) -> Option<String> {
    let mut log = File::open(log).ok()?;
    log.seek(SeekFrom::Start(log.metadata().ok()?.len().saturating_sub(64 << 10))).ok()?;
    let mut tail = Vec::new();
    log.read_to_end(&mut tail).ok()?;
    let mut entries =
        tail.rsplit(|byte| *byte == b'\n').flat_map(serde_json::from_slice::<serde_json::Value>);
    let error = entries.find(|entry| entry["level"] == "error")?;
    Some(error["msg"].as_str()?.lines().next()?.chars().take(1000).collect())
}

/// `runsc` has been seen to report success for an image that a full disk cut short.
pub fn check_checkpoint(image: &Path) -> Result<()> {
    for name in CHECKPOINT_FILES {
        let size = fs::metadata(image.join(name)).with_context(|| format!("runsc wrote no {name}"))?.len();
        ensure!(size > 0 && (name != "pages.img" || size % 4096 == 0), "runsc wrote only part of {name}");
    }
    let space = rustix::fs::statvfs(image).map_err(io::Error::from)?;
    ensure!(space.f_bfree * space.f_frsize >= 1 << 20, "the disk that holds {} is full", image.display());
    Ok(())
}

/// gVisor keeps the files of a failed checkpoint open, so removing them would free no space.
pub fn empty_checkpoint(image: &Path) {
    for name in CHECKPOINT_FILES {
        let _ = File::create(image.join(name));
    }
}

/// Builds from source report no version, so fitness is judged by what a binary offers.
pub fn check_fit(binary: &Path) -> Result<()> {
    let offered = |args: &[&str]| -> Result<String> {
        let output = Command::new(binary).args(args).output();
        let output = output.with_context(|| format!("running {}", binary.display()))?;
        Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
    };
    let offered = offered(&["flags"])? + &offered(&["help", "restore"])?;
    let needed = FLAGS.iter().map(|flag| flag[1..].split('=').next().unwrap_or_default());
    // The last is not used, but came in 2026 as did the fixes that checkpoints need.
    for flag in needed.chain(["-background", "-fs-restore-image-path"]) {
        ensure!(
            offered.split_whitespace().any(|word| word == flag),
            "{} has no {flag} flag, so it is too old (Debian's 2024 build is): Hibernal needs a 2026 release",
            binary.display()
        );
    }
    Ok(())
}

/// Those that a sandbox here is offered. Its memory restores only where all of them are.
pub fn cpu_features(binary: &Path) -> Result<Vec<String>> {
    let listed = Command::new(binary)
        .arg("cpu-features")
        .output()
        .with_context(|| format!("running {}", binary.display()))?;
    ensure!(listed.status.success(), "runsc cpu-features failed: {}", listed.status);
    Ok(String::from_utf8_lossy(&listed.stdout).trim().split(',').map(String::from).collect())
}
