//! An image of memory that is read straight from its packs, through FUSE, and so is never written out.
//!
//! A restore goes on reading after its workload has woken, and must outlive this process. So the reads are
//! answered by a process of their own. The mount is attached nowhere: it ends when its last file is closed,
//! and that ends the process.

mod server;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen,
};
use tempfile::TempDir;

pub use self::server::serve;
use crate::run::Run;
use crate::tree::{self, Target};
use crate::{Error, MEMORY, Snapshot, StagedTree, blocking};

const LARGEST_READ: usize = 1 << 20;

pub struct View {
    root: Option<OwnedFd>,
    /// What its server opens as it starts, which nobody waits for.
    _inputs: (TempDir, StagedTree),
}

impl View {
    /// A directory, for as long as this lives. Files that are opened in it stay good.
    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.root.as_ref().map_or(-1, AsRawFd::as_raw_fd))
            .into()
    }
}

/// Unmounting waits for the kernel.
impl Drop for View {
    fn drop(&mut self) {
        let mount = self.root.take();
        tokio::task::spawn_blocking(move || drop(mount));
    }
}

impl Snapshot {
    /// Ahead of the views of the snapshots that share its memory's packs.
    pub async fn expand_memory(&self) -> Result<(), Error> {
        self.stage(MEMORY).await.map(drop)
    }

    /// `server` must call [`serve`] with the arguments that are added to it. `None` if the image is at
    /// hand already, if there is none, or if this machine has no FUSE.
    pub async fn view_memory(&self, mut server: Command) -> Result<Option<View>, Error> {
        if self.vault.presence(self.uri()) == crate::Presence::Plain {
            return Ok(None);
        }
        let Some(staged) = self.stage(MEMORY).await? else { return Ok(None) };
        blocking(move || {
            let index = tempfile::tempdir_in(staged.vault.scratch()?)?;
            tree::unpack(&mut Index(staged.listing()?), File::open(&index)?.as_fd(), Target::Empty)?;
            server.arg(index.path());
            let root = mount(server, &staged)
                .inspect_err(|error| tracing::warn!("cannot restore straight from packs: {error}"));
            Ok(root.ok().map(|root| View { root: Some(root), _inputs: (index, staged) }))
        })
        .await
    }
}

fn mount(mut server: Command, staged: &StagedTree) -> io::Result<OwnedFd> {
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let system = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    let (fd, most) = (device.as_raw_fd().to_string(), LARGEST_READ.to_string());
    for (key, value) in
        [("fd", &*fd), ("rootmode", "40000"), ("user_id", "0"), ("group_id", "0"), ("max_read", &most)]
    {
        fsconfig_set_string(&system, key, value)?;
    }
    fsconfig_create(&system)?;
    let root = fsmount(&system, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::MOUNT_ATTR_RDONLY)?;

    for (place, pack) in &staged.packs {
        server.arg(place.to_string()).arg(pack.path());
    }
    server.env_clear().stdin(device).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    // Tokio reaps it. The command is dropped with our end of the device, so a dead server is noticed.
    tokio::process::Command::from(server).spawn()?;
    Ok(root)
}

/// Gives each file its size and runs in place of its contents.
struct Index<R>(R);

impl<R: Read> Read for Index<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<R: Read> tree::Source for Index<R> {
    fn fill(&mut self, file: &File, size: u64, finish: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let mut file = io::BufWriter::new(file);
        file.write_all(&size.to_le_bytes())?;
        while let Some(run) = Run::read(&mut self.0)? {
            run.write(&mut file)?;
        }
        Run::write_end(&mut file)?;
        file.flush()?;
        finish()
    }
}
