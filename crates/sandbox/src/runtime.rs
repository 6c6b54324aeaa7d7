//! Kept copies of a kernel (`runsc`, or what a microVM boots) and the guest, by digest. Memory restores
//! only under the pair that saved it, so an upgrade adds a pair and removes none.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::bundle::ACTOR_FILES;
use crate::microvm::assets;
use crate::{Assets, Monitor};

/// The guest and what it has Python and Node load, by their paths in its directory.
static GUEST_FILES: [(&str, &[u8]); 4] = [
    ("guest", include_bytes!(env!("HIBERNAL_GUEST"))),
    ("preload/sitecustomize.py", include_bytes!("../../guest/preload/sitecustomize.py")),
    ("preload/node.cjs", include_bytes!("../../guest/preload/node.cjs")),
    ("preload/openssl.node", include_bytes!(concat!(env!("OUT_DIR"), "/openssl.node"))),
];

/// Ends the name of an empty file, without which a program that is missing is a fault and not a choice.
pub const RETIRED: &str = ".retired";
/// Newer gVisor releases keep helper programs in this folder beside `runsc`.
const HELPERS: &str = "gvisor-bin";
const MICROVM: &str = "microvm-";

/// What a node runs new sandboxes with.
#[derive(Clone, Debug)]
pub enum RuntimeSource {
    Runsc(PathBuf),
    MicroVm(Assets),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RuntimeId {
    /// The digest of `runsc`, or `microvm-` and that of a microVM's assets.
    #[serde(rename = "runsc")]
    pub kernel: String,
    pub guest: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Runtime {
    pub id: RuntimeId,
    /// `runsc` or `hibernal-vm`.
    #[serde(rename = "runsc")]
    pub program: PathBuf,
    /// A microVM's.
    #[serde(default)]
    pub monitor: Option<Monitor>,
    /// The directory of `guest` and its preloads.
    pub guest_dir: PathBuf,
    /// The guests from before calls also have no place for the actor's files, which is how they are told.
    #[serde(default)]
    pub takes_calls: bool,
}

pub struct Runtimes {
    dir: PathBuf,
    current: Runtime,
    /// By the digest of each kept `runsc`, since releases differ in what they list.
    cpu_features: RwLock<HashMap<String, Vec<String>>>,
    /// Those of a microVM, which depend on no kernel.
    machine_features: Vec<String>,
    /// What lies beside every guest, by file name.
    published: Mutex<HashMap<String, String>>,
}

impl Runtimes {
    /// Keeps the kernel and this build's guest in `dir`; new sandboxes use that pair.
    pub fn install(dir: PathBuf, source: &RuntimeSource) -> Result<Self> {
        let keep_both = || -> Result<Runtime> {
            fs::create_dir_all(&dir)?;
            for half_done in fs::read_dir(&dir)?.flatten().map(|entry| entry.path()) {
                if half_done.is_dir() && half_done.extension().is_some() {
                    fs::remove_dir_all(half_done)?;
                }
            }
            let (kernel, monitor) = match source {
                RuntimeSource::Runsc(runsc) => {
                    (keep_runsc(&dir, runsc).with_context(|| runsc.display().to_string())?, None)
                }
                RuntimeSource::MicroVm(assets) => (keep_microvm(&dir, assets)?, Some(assets.monitor.clone())),
            };
            let id = RuntimeId { kernel, guest: guest_digest() };
            let runtime = Runtime { takes_calls: true, monitor, ..locate(&dir, id) };
            keep(&runtime.guest_dir, write_guest)?;
            Ok(runtime)
        };
        let current = keep_both().with_context(|| format!("copying the runtime to {}", dir.display()))?;
        let machine_features = current.monitor.as_ref().map(assets::cpu_features).unwrap_or_default();
        let runtimes = Self {
            dir,
            current,
            machine_features,
            cpu_features: RwLock::default(),
            published: Mutex::default(),
        };
        for name in runtimes.names() {
            if let Some(digest) = name.strip_prefix("runsc-") {
                let features = crate::runsc::cpu_features(&runtimes.dir.join(&name).join("runsc"))?;
                runtimes.cpu_features.write().insert(digest.to_owned(), features);
            }
        }
        Ok(runtimes)
    }

    /// The `runsc` that was last added to `dir`.
    pub fn newest_runsc(dir: &Path) -> Option<PathBuf> {
        let kept = fs::read_dir(dir).ok()?.flatten().map(|entry| entry.path());
        let whole = kept.filter(|dir| dir.extension().is_none()).map(|dir| dir.join("runsc"));
        whole
            .filter_map(|runsc| Some((runsc.metadata().ok()?.modified().ok()?, runsc)))
            .max()
            .map(|(_, it)| it)
    }

    pub fn current(&self) -> &Runtime {
        &self.current
    }

    /// Each kept program.
    pub fn names(&self) -> Vec<String> {
        let kept = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            kept.filter_map(|it| it.file_name().into_string().ok()).filter(|it| !it.contains('.')).collect();
        names.sort();
        names
    }

    /// Replaces a file beside every guest at a stroke, so that all sandboxes can read it.
    pub fn publish(&self, name: &str, contents: &str) -> io::Result<()> {
        let mut published = self.published.lock();
        published.insert(name.into(), contents.into());
        let mut guests = self.names().into_iter().filter(|name| name.starts_with("guest-"));
        guests.try_for_each(|guest| self.replace(&self.dir.join(guest).join(name), contents))
    }

    fn replace(&self, path: &Path, contents: &str) -> io::Result<()> {
        if fs::read_to_string(path).ok().as_deref() == Some(contents) {
            return Ok(());
        }
        let staged = self.dir.join("published.new");
        fs::write(&staged, contents)?;
        fs::set_permissions(&staged, Permissions::from_mode(0o444))?;
        fs::rename(staged, path)
    }

    /// Where a program is, if it is kept.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        Some(self.dir.join(name)).filter(|path| path.exists())
    }

    /// Blocks. What another node needs of the program kept at `path`, in the order that its digest takes
    /// them. A directory's path ends in `/`.
    pub fn contents(name: &str, path: &Path) -> Result<Vec<String>> {
        let mut paths = match name.starts_with("runsc-") {
            true => [vec!["runsc".into()], helpers(&path.join("runsc"))?].concat(),
            false if name.starts_with(MICROVM) => assets::FILES.map(String::from).into(),
            false => GUEST_FILES.iter().map(|(file, _)| file.to_string()).collect(),
        };
        paths.push(format!("{ACTOR_FILES}/"));
        paths.retain(|it| path.join(it).exists());
        ensure!(has_digest(name, path, &paths)?, "{} does not have that digest", path.display());
        Ok(paths)
    }

    /// A place for another node's [`Self::contents`].
    pub fn stage(&self) -> io::Result<TempDir> {
        tempfile::Builder::new().prefix("fetched").suffix(".new").tempdir_in(&self.dir)
    }

    /// Blocks. Keeps what was staged, or gives `false` if it lacks the digest in `name`. It is not run before.
    pub fn admit(&self, name: &str, staged: &Path, paths: &[String]) -> Result<bool> {
        if !has_digest(name, staged, paths)? {
            return Ok(false);
        }
        for part in paths.iter().flat_map(|path| Path::new(path).ancestors()) {
            let file = File::open(staged.join(part))?;
            file.set_permissions(Permissions::from_mode(0o755))?;
            // Or `newest_runsc` would take it for this node's own.
            file.set_modified(SystemTime::UNIX_EPOCH)?;
            file.sync_all()?;
        }
        if let Some(digest) = name.strip_prefix("runsc-") {
            let features = crate::runsc::cpu_features(&staged.join("runsc"))?;
            self.cpu_features.write().insert(digest.to_owned(), features);
        }
        let published = self.published.lock();
        if name.starts_with("guest-") {
            published.iter().try_for_each(|(file, contents)| self.replace(&staged.join(file), contents))?;
        }
        fs::rename(staged, self.dir.join(name))?;
        Ok(true)
    }

    pub fn retire(&self, name: &str) -> io::Result<()> {
        let (kept, aside) = (self.dir.join(name), self.dir.join(name).with_extension("old"));
        File::create(self.dir.join(format!("{name}{RETIRED}")))?.sync_all()?;
        if kept.exists() {
            fs::rename(kept, &aside)?;
            fs::remove_dir_all(aside)?;
        }
        Ok(())
    }

    pub fn was_retired(&self, name: &str) -> bool {
        self.path(&format!("{name}{RETIRED}")).is_some()
    }

    pub fn cpu_features(&self, id: &RuntimeId) -> Vec<String> {
        match &self.current.monitor {
            Some(_) => self.machine_features.clone(),
            None => self.cpu_features.read().get(&id.kernel).cloned().unwrap_or_default(),
        }
    }

    /// Only one of this node's class is of use to it.
    pub fn find(&self, id: &RuntimeId) -> Option<Runtime> {
        let runtime = Runtime { monitor: self.current.monitor.clone(), ..locate(&self.dir, id.clone()) };
        let is_kept = runtime.program.exists() && runtime.guest_dir.exists();
        (is_kept && id.class() == self.current.id.class()).then_some(runtime)
    }
}

impl Runtime {
    /// The monitor that a microVM's kernel was kept for, unless that is the one at hand.
    pub fn missing_monitor(&self) -> Option<String> {
        let at_hand = self.monitor.as_ref()?.to_string();
        assets::monitor_of(self.program.parent()?).filter(|wanted| *wanted != at_hand)
    }
}

impl RuntimeId {
    /// Those of its two programs, which are also those of their directories.
    pub fn names(&self) -> [String; 2] {
        let prefix = if self.is_microvm() { "" } else { "runsc-" };
        [format!("{prefix}{}", self.kernel), format!("guest-{}", self.guest)]
    }

    pub fn class(&self) -> &'static str {
        if self.is_microvm() { "microvm" } else { "gvisor" }
    }

    fn is_microvm(&self) -> bool {
        self.kernel.starts_with(MICROVM)
    }
}

fn locate(dir: &Path, id: RuntimeId) -> Runtime {
    let [kernel, guest] = id.names();
    let guest_dir = dir.join(guest);
    Runtime {
        program: dir.join(kernel).join(if id.is_microvm() { assets::PROGRAM } else { "runsc" }),
        monitor: None,
        takes_calls: guest_dir.join(ACTOR_FILES).is_dir(),
        guest_dir,
        id,
    }
}

/// Returns its [`RuntimeId::kernel`].
fn keep_runsc(dir: &Path, runsc: &Path) -> io::Result<String> {
    let runsc = runsc.canonicalize()?;
    let digest = runsc_digest(&runsc)?;
    keep(&dir.join(format!("runsc-{digest}")), |staged| {
        for helper in helpers(&runsc)? {
            fs::create_dir_all(staged.join(HELPERS))?;
            write_program(File::open(runsc.with_file_name(&helper))?, &staged.join(helper))?;
        }
        write_program(File::open(&runsc)?, &staged.join("runsc"))
    })?;
    Ok(digest)
}

/// The same.
fn keep_microvm(dir: &Path, assets: &Assets) -> Result<String> {
    let contents = assets.read()?;
    let name = format!("{MICROVM}{}", blake3::hash(&contents.concat()));
    keep(&dir.join(&name), |staged| {
        let mut files = assets::FILES.iter().zip(&contents);
        files.try_for_each(|(file, contents)| write_program(&contents[..], &staged.join(file)))
    })?;
    Ok(name)
}

/// Their paths from the directory of `runsc`, in order.
fn helpers(runsc: &Path) -> io::Result<Vec<String>> {
    let found = fs::read_dir(runsc.with_file_name(HELPERS)).into_iter().flatten();
    let mut paths: Vec<_> =
        found.map(|it| Ok(format!("{HELPERS}/{}", it?.file_name().display()))).collect::<io::Result<_>>()?;
    paths.sort();
    Ok(paths)
}

/// It covers the helpers, since they too are run as root.
fn runsc_digest(runsc: &Path) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(File::open(runsc)?)?;
    for helper in helpers(runsc)? {
        let digest =
            blake3::Hasher::new().update_reader(File::open(runsc.with_file_name(&helper))?)?.finalize();
        hasher.update(format!("\0{helper}\0{digest}").as_bytes());
    }
    Ok(hasher.finalize().to_string())
}

fn has_digest(name: &str, dir: &Path, paths: &[String]) -> io::Result<bool> {
    let found = if name.starts_with("runsc-") {
        format!("runsc-{}", runsc_digest(&dir.join("runsc"))?)
    } else {
        let mut hasher = blake3::Hasher::new();
        for path in paths.iter().filter(|path| !path.ends_with('/')) {
            hasher.update_reader(File::open(dir.join(path))?)?;
        }
        format!("{}{}", if name.starts_with(MICROVM) { MICROVM } else { "guest-" }, hasher.finalize())
    };
    Ok(found == name)
}

fn guest_digest() -> String {
    let mut hasher = blake3::Hasher::new();
    for (_, contents) in GUEST_FILES {
        hasher.update(contents);
    }
    hasher.finalize().to_string()
}

fn write_guest(dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir.join(ACTOR_FILES))?;
    let preloads = dir.join("preload");
    fs::create_dir_all(&preloads)?;
    fs::set_permissions(&preloads, Permissions::from_mode(0o755))?;
    for (path, contents) in GUEST_FILES {
        write_program(contents, &dir.join(path))?;
    }
    File::open(preloads)?.sync_all()
}

/// Makes `dir` appear whole or not at all.
fn keep(dir: &Path, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    if dir.exists() {
        return Ok(());
    }
    let staged = dir.with_extension("new");
    fs::create_dir_all(&staged)?;
    fs::set_permissions(&staged, Permissions::from_mode(0o755))?;
    fill(&staged)?;
    File::open(&staged)?.sync_all()?;
    fs::rename(staged, dir)
}

fn write_program(mut program: impl Read, path: &Path) -> io::Result<()> {
    let mut file = File::create(path)?;
    io::copy(&mut program, &mut file)?;
    file.set_permissions(Permissions::from_mode(0o755))?;
    file.sync_all()
}
