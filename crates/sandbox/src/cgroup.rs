//! Limits and killing, on a pure v2 host or one with its controllers on v1.
//!
//! Killing always goes through v2. `runsc` joins the v1 hierarchies by itself, and tells the workload
//! the limits that it finds.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const CPU_PERIOD_MICROS: u64 = 100_000;
const EXIT_MILLICORES: u64 = 2000;
const SETTLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    Unified,
    Hybrid,
}

/// Since a sandbox was made, gVisor's own included.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuTime {
    pub used: Duration,
    /// While something in it could have run and was not let.
    pub waited: Duration,
}

#[derive(Clone)]
pub(crate) struct Cgroup {
    layout: Layout,
    /// Relative to the root of each hierarchy.
    path: PathBuf,
}

impl Cgroup {
    /// The parent of one installation's sandboxes. It is not under our own cgroup, so that a service
    /// manager which stops the server leaves them running.
    pub(crate) fn top(name: &str) -> Result<Self> {
        let root = Path::new(ROOT);
        let (layout, missing) = if let Ok(offered) = fs::read_to_string(root.join("cgroup.controllers")) {
            (
                Layout::Unified,
                CONTROLLERS.iter().find(|name| !offered.split_whitespace().any(|it| it == **name)),
            )
        } else if root.join("unified/cgroup.controllers").exists() {
            (Layout::Hybrid, CONTROLLERS.iter().find(|name| !root.join(name).exists()))
        } else {
            bail!("no cgroup v2 tree under {ROOT}; boot with systemd.unified_cgroup_hierarchy=1");
        };
        if let Some(name) = missing {
            bail!("the {name} cgroup controller is missing; boot with cgroup_enable={name}");
        }
        Ok(Self { layout, path: name.into() })
    }

    pub(crate) fn child(&self, name: &str) -> Self {
        Self { layout: self.layout, path: self.path.join(name) }
    }

    pub(crate) fn children(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(self.unified())? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                names.push(entry.file_name().to_string_lossy().into_owned());
            }
        }
        Ok(names)
    }

    /// The path as an OCI spec gives it.
    pub(crate) fn oci_path(&self) -> PathBuf {
        Path::new("/").join(&self.path)
    }

    pub(crate) fn create(&self) -> Result<()> {
        let make =
            |dir: PathBuf| fs::create_dir_all(&dir).with_context(|| format!("making {}", dir.display()));
        make(self.unified())?;
        match self.layout {
            Layout::Unified => {
                write(self.unified().with_file_name("cgroup.subtree_control"), "+cpu +memory +pids")
            }
            Layout::Hybrid => CONTROLLERS.iter().try_for_each(|name| make(self.controller(name))),
        }
    }

    /// `None` lifts the limit.
    pub(crate) fn limit_memory(&self, bytes: Option<u64>) -> Result<()> {
        let dir = self.controller("memory");
        match self.layout {
            Layout::Unified => write(dir.join("memory.max"), bytes.map_or("max".into(), |it| it.to_string())),
            Layout::Hybrid => {
                write(dir.join("memory.limit_in_bytes"), bytes.map_or("-1".into(), |it| it.to_string()))
            }
        }
    }

    /// Makes passing the memory limit end the whole sandbox, rather than send it to swap.
    pub(crate) fn forbid_swap(&self) -> Result<()> {
        let dir = self.controller("memory");
        match self.layout {
            Layout::Unified => {
                // The file is missing on kernels that do not account for swap.
                let _ = write(dir.join("memory.swap.max"), "0");
                write(dir.join("memory.oom.group"), "1")
            }
            Layout::Hybrid => write(dir.join("memory.swappiness"), "0"),
        }
    }

    pub(crate) fn limit_cpu(&self, millicores: u64) -> Result<()> {
        // The kernel's smallest quota is a millisecond.
        let quota = (millicores * CPU_PERIOD_MICROS / 1000).max(1000);
        match self.layout {
            Layout::Unified => {
                write(self.controller("cpu").join("cpu.max"), format!("{quota} {CPU_PERIOD_MICROS}"))
            }
            Layout::Hybrid => write(self.controller("cpu").join("cpu.cfs_quota_us"), quota.to_string()),
        }
    }

    /// A background sandbox gets the CPU only when its siblings leave it idle.
    pub(crate) fn set_background(&self, background: bool) -> Result<()> {
        let dir = self.controller("cpu");
        match self.layout {
            Layout::Unified => write(dir.join("cpu.weight"), if background { "1" } else { "100" }),
            Layout::Hybrid => write(dir.join("cpu.shares"), if background { "2" } else { "1024" }),
        }
    }

    pub(crate) fn limit_threads(&self, threads: u64) -> Result<()> {
        write(self.controller("pids").join("pids.max"), threads.to_string())
    }

    pub(crate) fn ran_out_of_memory(&self) -> bool {
        let events = match self.layout {
            Layout::Unified => "memory.events",
            Layout::Hybrid => "memory.oom_control",
        };
        let events = fs::read_to_string(self.controller("memory").join(events)).unwrap_or_default();
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|kills| kills != "0"))
    }

    pub(crate) fn cpu_time(&self) -> CpuTime {
        let micros = |file, label| {
            let text = fs::read_to_string(self.unified().join(file)).ok()?;
            text.split_once(label)?.1.split_whitespace().next()?.parse().ok().map(Duration::from_micros)
        };
        // Some kernels keep no record of pressure.
        CpuTime {
            used: micros("cpu.stat", "usage_usec ").unwrap_or_default(),
            waited: micros("cpu.pressure", "total=").unwrap_or_default(),
        }
    }

    /// What it holds, and the cache of files beside that. gVisor keeps a workload's pages in shared memory.
    pub(crate) fn memory_used(&self) -> (u64, u64) {
        let text = fs::read_to_string(self.controller("memory").join("memory.stat")).unwrap_or_default();
        let bytes = |label| {
            text.lines().find_map(|line| line.strip_prefix(label)?.parse::<u64>().ok()).unwrap_or_default()
        };
        let [private, files, shared] = match self.layout {
            Layout::Unified => ["anon ", "file ", "shmem "].map(bytes),
            Layout::Hybrid => ["total_rss ", "total_cache ", "total_shmem "].map(bytes),
        };
        (private + shared, files.saturating_sub(shared))
    }

    pub(crate) fn procs_file(&self) -> io::Result<File> {
        File::options().write(true).open(self.unified().join("cgroup.procs"))
    }

    /// For a process that has started in the v2 tree, and does not join the others by itself.
    pub(crate) fn charge(&self, pid: u32) -> Result<()> {
        let mut others = CONTROLLERS.iter().filter(|_| self.layout == Layout::Hybrid);
        others.try_for_each(|name| write(self.controller(name).join("cgroup.procs"), pid.to_string()))
    }

    pub(crate) fn set_frozen(&self, is_frozen: bool) -> Result<()> {
        write(self.unified().join("cgroup.freeze"), if is_frozen { "1" } else { "0" })
    }

    pub(crate) fn holds(&self, pid: i32) -> bool {
        let procs = fs::read_to_string(self.unified().join("cgroup.procs")).unwrap_or_default();
        procs.lines().any(|line| line.parse() == Ok(pid))
    }

    /// Kills every process, waits until they are gone, and removes the cgroup. It blocks.
    pub(crate) fn destroy(&self) -> Result<()> {
        let deadline = Instant::now() + SETTLE_TIMEOUT;
        // Freeing a process's memory counts against the quota too.
        let _ = self.limit_cpu(EXIT_MILLICORES);
        loop {
            // Again each time: a `runsc` command may have been on its way in.
            let _ = write(self.unified().join("cgroup.kill"), "1");
            match self.remove() {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                removed => {
                    return removed.with_context(|| format!("removing cgroup {}", self.path.display()));
                }
            }
        }
    }

    pub(crate) fn remove(&self) -> io::Result<()> {
        let mut dirs = Vec::new();
        if self.layout == Layout::Hybrid {
            dirs.extend(fs::read_dir(ROOT)?.flatten().map(|hierarchy| hierarchy.path().join(&self.path)));
            dirs.retain(|dir| *dir != self.unified());
        }
        // Last, because it is how a restarted server finds leftovers.
        dirs.push(self.unified());
        dirs.iter().try_for_each(|dir| match fs::remove_dir(dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        })
    }

    fn unified(&self) -> PathBuf {
        self.controller("unified")
    }

    fn controller(&self, name: &str) -> PathBuf {
        match self.layout {
            Layout::Unified => Path::new(ROOT).join(&self.path),
            Layout::Hybrid => Path::new(ROOT).join(name).join(&self.path),
        }
    }
}

fn write(path: PathBuf, value: impl AsRef<str>) -> Result<()> {
    let value = value.as_ref();
    fs::write(&path, value).with_context(|| format!("writing {value:?} to {}", path.display()))
}
