//! A sandbox's writable storage: an ext4 file system of its own, which is what enforces its byte and
//! inode limits on any host file system.
//!
//! The backing file is sparse and has no name, so it is freed with its last user. It has no journal and
//! ignores flushes, because only snapshots have to survive a power cut.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, SeekFrom};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

use crate::headroom;

pub(crate) const MKFS: &str = "mkfs.ext4";
const BYTES_PER_INODE: &str = "16384";
/// Not `discard`: with no journal, that has each removal of a file wait for the host.
const MOUNT_OPTIONS: [&str; 3] = ["nobarrier", "noinit_itable", "no_prefetch_block_bitmaps"];
/// How much of what is freed the host may go on holding.
const MOST_STALE_BYTES: i64 = 16 << 20;
const SECTOR_BYTES: i64 = 512;

/// One of the directory trees that a sandbox writes to.
#[derive(Clone, Copy, Debug)]
pub enum Tree<'a> {
    /// A container's changes to its image, as an overlay upper directory.
    Rootfs(&'a str),
    Volume(&'a str),
}

impl Tree<'_> {
    pub fn name(&self) -> String {
        match self {
            Tree::Rootfs(container) => format!("rootfs.{container}"),
            Tree::Volume(volume) => format!("volume.{volume}"),
        }
    }
}

pub struct Disk {
    device: PathBuf,
    /// A mount that is attached nowhere.
    mount: OwnedFd,
    /// The least [`Disk::surplus`] since the host last held nothing stale.
    trimmed_at: AtomicI64,
}

impl Disk {
    pub(crate) fn open(device: PathBuf) -> Result<Self> {
        let mount = detached_mount(&device).with_context(|| format!("mounting {}", device.display()))?;
        let mut disk = Self { device, mount, trimmed_at: AtomicI64::default() };
        disk.trimmed_at = disk.surplus().unwrap_or_default().into();
        Ok(disk)
    }

    pub(crate) fn device(&self) -> &Path {
        &self.device
    }

    pub(crate) fn mount_at(&self, path: &Path) -> io::Result<()> {
        let mount = detached_mount(&self.device)?;
        let flags = mount::MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        Ok(mount::move_mount(&mount, "", rustix::fs::CWD, path, flags)?)
    }

    /// Opens a tree, and makes it if need be. Never write to a `Rootfs` tree while a sandbox has this disk.
    pub fn tree(&self, tree: Tree<'_>) -> io::Result<OwnedFd> {
        match rustix::fs::mkdirat(&self.mount, tree.name(), Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => open_directory(self.mount.as_fd(), tree.name()),
            Err(error) => Err(error.into()),
        }
    }

    pub fn used_bytes(&self) -> io::Result<u64> {
        let root = self.root()?;
        let space = rustix::fs::fstatvfs(&root)?;
        Ok(((space.f_blocks - space.f_bfree) * space.f_frsize).saturating_sub(headroom::bytes(root.as_fd())))
    }

    /// Leaves the workload about this much free space, or with `None` all that there is.
    pub fn ration(&self, free_bytes: Option<u64>) -> io::Result<()> {
        headroom::leave(self.root()?.as_fd(), free_bytes.unwrap_or(u64::MAX))
    }

    /// Blocks. Returns to the host the space of what has been removed, once that is worth it.
    pub fn give_back_freed(&self) {
        let Some(surplus) = self.surplus() else { return };
        if surplus - self.trimmed_at.fetch_min(surplus, Ordering::Relaxed) > MOST_STALE_BYTES {
            self.trimmed_at.store(surplus, Ordering::Relaxed);
            // It fails if the host's file system cannot make holes.
            let _ = self.root().and_then(|root| hibernal_kernel::file_system::trim(root.as_fd()));
        }
    }

    /// How many more bytes the device has been sent than are in use. It grows by what is freed or rewritten.
    fn surplus(&self) -> Option<i64> {
        let counts = Path::new("/sys/block").join(self.device.file_name()?).join("stat");
        let sectors: i64 = fs::read_to_string(counts).ok()?.split_whitespace().nth(6)?.parse().ok()?;
        Some(sectors * SECTOR_BYTES - self.used_bytes().ok()?.cast_signed())
    }

    pub(crate) fn root(&self) -> io::Result<OwnedFd> {
        open_directory(self.mount.as_fd(), ".")
    }
}

pub(crate) fn open_directory(at: BorrowedFd<'_>, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(at, path.as_ref(), OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

fn detached_mount(device: &Path) -> io::Result<OwnedFd> {
    let context = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "source", device)?;
    for option in MOUNT_OPTIONS {
        mount::fsconfig_set_flag(&context, option)?;
    }
    mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOATIME;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// The few written parts of an empty file system, by offset.
type Blank = Vec<(u64, Vec<u8>)>;

/// Makes empty disks. `mkfs` runs once for each size; after that a disk is a few small writes.
pub(crate) struct Formatter {
    dir: PathBuf,
    blanks: Mutex<HashMap<u64, Arc<Blank>>>,
}

impl Formatter {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self { dir, blanks: Mutex::default() }
    }

    pub(crate) fn empty_disk(&self, bytes: u64) -> Result<Disk> {
        let blank = self.blank(bytes).context("formatting a sandbox's disk")?;
        let write = || -> io::Result<File> {
            let file = tempfile::tempfile_in(&self.dir)?;
            file.set_len(bytes)?;
            blank.iter().try_for_each(|(offset, data)| file.write_all_at(data, *offset))?;
            Ok(file)
        };
        let file = write().with_context(|| format!("making a sandbox's disk in {}", self.dir.display()))?;
        let (device, _attached) =
            hibernal_kernel::loop_device::attach(&file).context("attaching a loop device")?;
        Disk::open(device)
    }

    fn blank(&self, bytes: u64) -> Result<Arc<Blank>> {
        let mut blanks = self.blanks.lock();
        if let Some(blank) = blanks.get(&bytes) {
            return Ok(blank.clone());
        }
        let file = tempfile::tempfile_in(&self.dir)?;
        file.set_len(bytes)?;
        let mkfs = Command::new(MKFS)
            .args(["-qF", "-b", "4096", "-I", "256", "-i", BYTES_PER_INODE, "-m", "0"])
            .args(["-O", "^has_journal,^resize_inode,sparse_super2"])
            .args(["-E", "num_backup_sb=0,lazy_itable_init=1,nodiscard", "/proc/self/fd/0"])
            .stdin(file.try_clone()?)
            .output()
            .with_context(|| format!("running {MKFS}; install e2fsprogs"))?;
        ensure!(mkfs.status.success(), "{MKFS}: {}", String::from_utf8_lossy(&mkfs.stderr).trim());

        let mut blank = Blank::new();
        let mut end = 0;
        loop {
            let start = match rustix::fs::seek(&file, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => break,
                start => start?,
            };
            end = rustix::fs::seek(&file, SeekFrom::Hole(start))?;
            for offset in (start..end).step_by(4096) {
                let mut block = vec![0; (end - offset).min(4096) as usize];
                file.read_exact_at(&mut block, offset)?;
                if block.iter().any(|byte| *byte != 0) {
                    blank.push((offset, block));
                }
            }
        }
        Ok(blanks.entry(bytes).or_insert(Arc::new(blank)).clone())
    }
}
