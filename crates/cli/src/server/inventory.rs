//! The list of all that a backup holds, without which a file that went missing might not be missed.
//!
//! It is a line with the version, a line with the checksum of the rest, and then `CHECKSUM PATH` for each
//! file and `- PATH` for each directory. It is written last, so it also tells that the backup was finished.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::data_dir::sync_file_system;

const FILE: &str = "inventory";
const FORMAT: &str = "hibernal-backup ";
const VERSION: u32 = 1;

/// Returns once the whole backup is synced.
pub fn write(backup: &Path) -> io::Result<()> {
    let mut lines = String::new();
    list(backup, Path::new(""), &mut lines)?;
    sync_file_system(backup)?;
    let checksum = blake3::hash(lines.as_bytes());
    fs::write(backup.join(FILE), format!("{FORMAT}{VERSION}\n{checksum}\n{lines}"))?;
    sync_file_system(backup)
}

/// Reads every file.
pub fn verify(backup: &Path) -> Result<()> {
    let (file, shown) = (backup.join(FILE), backup.display());
    let text = fs::read(&file).with_context(|| format!("{shown} is not a finished backup"))?;
    let (text, damaged) =
        (String::from_utf8_lossy(&text), |path: &Path| format!("{} is damaged", path.display()));
    let mut parts = text.splitn(3, '\n');
    let version = parts.next().and_then(|line| line.strip_prefix(FORMAT)?.parse::<u32>().ok());
    let version = version.with_context(|| damaged(&file))?;
    ensure!(version <= VERSION, "{shown} was made by a newer Hibernal; upgrade this one");
    let (expected, lines) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    ensure!(blake3::hash(lines.as_bytes()).to_string() == expected, damaged(&file));
    for (expected, path) in lines.lines().filter_map(|line| line.split_once(' ')) {
        let path = backup.join(path);
        let found = checksum(&path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(found == expected, damaged(&path));
    }
    Ok(())
}

fn list(backup: &Path, within: &Path, lines: &mut String) -> io::Result<()> {
    for entry in fs::read_dir(backup.join(within))? {
        let path = within.join(entry?.file_name());
        *lines += &format!("{} {}\n", checksum(&backup.join(&path))?, path.display());
        if backup.join(&path).is_dir() {
            list(backup, &path, lines)?;
        }
    }
    Ok(())
}

fn checksum(path: &Path) -> io::Result<String> {
    if path.is_dir() {
        return Ok("-".into());
    }
    Ok(blake3::Hasher::new().update_reader(File::open(path)?)?.finalize().to_string())
}
