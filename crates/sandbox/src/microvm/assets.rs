//! What a microVM is made from, and the directory in which that is kept by digest.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Monitor;

pub const PROGRAM: &str = "hibernal-vm";
pub const KERNEL: &str = "kernel";
pub const INITRD: &str = "initrd";
/// Says which monitor it is for. The monitor itself is the host's, with its libraries, and is not kept.
const MONITOR: &str = "monitor";
/// In the order that the digest takes them.
pub const FILES: [&str; 4] = [PROGRAM, KERNEL, INITRD, MONITOR];

static BUILT: &[u8] = include_bytes!(env!("HIBERNAL_VM"));
const CPIO_MAGIC: &str = "070701";

#[derive(Clone, Debug)]
pub struct Assets {
    pub monitor: Monitor,
    /// A bzImage, or an ELF file that boots by PVH.
    pub kernel: PathBuf,
    /// An uncompressed cpio archive, as `scripts/guest-kernel` makes.
    pub modules: PathBuf,
}

impl Assets {
    /// It fails for files that are plainly something else.
    pub fn read_kernel(kernel: &Path, modules: &Path) -> Result<(Vec<u8>, Vec<u8>)> {
        let read = |path: &Path| {
            let shown = path.display();
            fs::read(path)
                .with_context(|| format!("cannot read {shown}, which `scripts/guest-kernel` builds"))
        };
        let (image, archive) = (read(kernel)?, read(modules)?);
        let is_kernel = image.starts_with(b"\x7fELF") || image.get(0x202..0x206) == Some(b"HdrS");
        ensure!(is_kernel, "{} is not an x86 Linux kernel", kernel.display());
        ensure!(
            archive.starts_with(CPIO_MAGIC.as_bytes()),
            "{} is not the archive of modules that `scripts/guest-kernel` builds",
            modules.display()
        );
        Ok((image, archive))
    }

    /// The contents of [`FILES`].
    pub(crate) fn read(&self) -> Result<[Vec<u8>; 4]> {
        let (kernel, mut initrd) = Self::read_kernel(&self.kernel, &self.modules)?;
        // The kernel unpacks one archive after another.
        add_to_cpio(&mut initrd, "init", 0o100755, BUILT);
        add_to_cpio(&mut initrd, "TRAILER!!!", 0, &[]);
        Ok([BUILT.into(), kernel, initrd, self.monitor.to_string().into()])
    }
}

/// The monitor that a kept directory is for.
pub fn monitor_of(dir: &Path) -> Option<String> {
    fs::read_to_string(dir.join(MONITOR)).ok()
}

/// Those that a guest may have come to depend on.
pub fn cpu_features(monitor: &Monitor) -> Vec<String> {
    if monitor.is_emulated { vec!["emulation".into()] } else { crate::doctor::cpu_flags() }
}

fn add_to_cpio(archive: &mut Vec<u8>, name: &str, mode: usize, contents: &[u8]) {
    let fields = [0, mode, 0, 0, 1, 0, contents.len(), 0, 0, 0, 0, name.len() + 1, 0];
    let header = format!("{CPIO_MAGIC}{}{name}\0", fields.map(|field| format!("{field:08x}")).concat());
    for part in [&[], header.as_bytes(), contents] {
        archive.extend(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
