//! `restore`: makes a new installation from a backup, which is only read.
//!
//! Every object gets a new name, even in the same bucket, so nothing is shared with the installation that
//! was backed up or with an earlier restore. The database goes last: without it there is no installation.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use hibernal_store::Store;

use super::credentials::KEY_FILE;
use super::data_dir::{DATABASE_FILE, DataDir, private_file, sync_file_system};
use super::inventory;
use super::options::location;
use super::transfer::{self, CREDENTIALS, Places, RESTORED};
use crate::client::config::DEFAULT_DATA_DIR;
use crate::client::output::{emit, note};

/// A new file system has it.
const LOST_AND_FOUND: &str = "lost+found";

#[derive(clap::Args)]
pub struct RestoreOptions {
    /// What `hibernal backup` made
    #[arg(value_name = "BACKUP")]
    backup: PathBuf,
    /// A directory that is new or empty
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
    /// Where the snapshots go, as a file:, s3: or gs: URL [default: DIR/storage]
    #[arg(long, value_name = "URL", value_parser = location)]
    storage: Option<String>,
}

pub fn run(options: RestoreOptions) -> Result<()> {
    let shown = options.data_dir.display();
    let found = contents(&options.data_dir).with_context(|| format!("cannot read {shown}"))?;
    ensure!(found.is_empty(), "{shown} is not empty; choose another --data-dir");
    inventory::verify(&options.backup).context("cannot restore")?;
    let dir = DataDir::claim(&options.data_dir)?;
    let summary = tokio::runtime::Runtime::new()?.block_on(fill(&options, &dir));
    // Or `up` would take what is there for a new installation, and `restore` would refuse it.
    emit(summary.inspect_err(|_| empty(&dir.path)).context("cannot restore")?)
}

fn contents(dir: &Path) -> io::Result<Vec<PathBuf>> {
    if !dir.try_exists()? {
        return Ok(Vec::new());
    }
    let paths = fs::read_dir(dir)?.map(|entry| entry.map(|it| it.path()));
    paths.filter(|path| !path.as_ref().is_ok_and(|it| it.ends_with(LOST_AND_FOUND))).collect()
}

fn empty(dir: &Path) {
    for path in contents(dir).unwrap_or_default() {
        let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    }
}

async fn fill(options: &RestoreOptions, dir: &DataDir) -> Result<String> {
    let (from, scratch) = (&options.backup, dir.scratch()?);
    hibernal_sandbox::doctor::check_holds_layers(&dir.path)?;
    note(format_args!("copying runtimes and unpacking images"));
    let images = hibernal_node::restore(from, &dir.path)?;

    let storage = options.storage.clone().map_or_else(|| dir.default_storage(), Ok)?;
    let records = transfer::working_copy(from, scratch.path()).await.context("cannot read the database")?;
    let snapshots = transfer::prepare(&records).await?;
    let folder = format!("{RESTORED}{:016x}", fastrand::u64(..));
    note(format_args!("copying {} snapshots to {folder}/ in storage", snapshots.len()));
    let places = Places::new(&storage, folder, &records.all().await?);
    transfer::copy_snapshots(from, &from.join(KEY_FILE), &records, &snapshots, &places).await?;
    for (name, readers) in CREDENTIALS {
        let text = fs::read_to_string(from.join(name)).with_context(|| format!("cannot read {name}"))?;
        dir.write(name, &text, readers)?;
    }

    let (filled, whole) = (scratch.path().join("filled.db"), scratch.path().join("whole.db"));
    let target = Store::open(&filled).await?;
    records.copy_to(&target, &|uri| places.moved(uri)).await.context("cannot fill the new database")?;
    // As one file, with nothing left in a log beside it.
    private_file(&whole)?;
    Store::copy_file(&filled, &whole).await?;
    sync_file_system(&dir.path)?;
    fs::rename(whole, dir.path.join(DATABASE_FILE))?;
    sync_file_system(&dir.path)?;
    places.tell_what_was_given_up();
    Ok(format!(
        "Restored every record, {} snapshots and {images} images to {}. Do not run it beside the installation \
         that was backed up, or each actor would run twice.\n",
        snapshots.len(),
        dir.path.display()
    ))
}
