//! A node's images and runtimes, on their way into a backup and out of it.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hibernal_image::BackedUp;
use hibernal_sandbox::{RETIRED, Runtimes};

use crate::{IMAGES_DIR, RUNTIMES_DIR};

/// Blocks. A server may be running. Nothing is synced.
pub fn back_up(
    data_dir: &Path,
    runtimes_in_use: &BTreeSet<String>,
    images_in_use: &BTreeSet<String>,
    backup: &Path,
) -> Result<BackedUp> {
    let copies = backup.join(RUNTIMES_DIR);
    copy_runtimes(&data_dir.join(RUNTIMES_DIR), &copies)?;
    for name in runtimes_in_use {
        let is_accounted_for = copies.join(name).exists() || copies.join(format!("{name}{RETIRED}")).exists();
        ensure!(is_accounted_for, "the runtime {name} is missing");
    }
    Ok(hibernal_image::back_up(&data_dir.join(IMAGES_DIR), images_in_use, &backup.join(IMAGES_DIR))?)
}

/// Blocks. Returns how many images there were. Nothing is synced.
pub fn restore(backup: &Path, data_dir: &Path) -> Result<usize> {
    copy_runtimes(&backup.join(RUNTIMES_DIR), &data_dir.join(RUNTIMES_DIR))?;
    Ok(hibernal_image::restore(&backup.join(IMAGES_DIR), &data_dir.join(IMAGES_DIR))?)
}

/// With the marks of those that were retired.
fn copy_runtimes(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from).with_context(|| format!("cannot read {}", from.display()))? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let (original, copy) = (from.join(&name), to.join(&name));
        if name.ends_with(RETIRED) {
            File::create(copy)?;
        } else if !name.contains('.') {
            copy_program(&name, &original, &copy)
                .with_context(|| format!("cannot copy the runtime {name}"))?;
        }
    }
    Ok(())
}

fn copy_program(name: &str, from: &Path, to: &Path) -> Result<()> {
    for path in Runtimes::contents(name, from)? {
        fs::create_dir_all(to.join(path.rsplit_once('/').unwrap_or_default().0))?;
        if !path.ends_with('/') {
            fs::copy(from.join(&path), to.join(&path))?;
            // Its age tells which `runsc` was the last in use.
            File::open(to.join(&path))?.set_modified(from.join(&path).metadata()?.modified()?)?;
        }
        // A backup may have been kept where modes are not.
        for part in Path::new(&path).ancestors() {
            fs::set_permissions(to.join(part), Permissions::from_mode(0o755))?;
        }
    }
    Runtimes::contents(name, to).map(drop)
}
