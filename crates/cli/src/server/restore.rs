//! `restore`: makes a new installation from a backup, which is only read.
//!
//! Every object gets a new name, even in the same bucket, so nothing is shared with the installation that
//! was backed up or with an earlier restore. The database goes last: without it there is no installation.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hibernal_store::Store;

use super::backup::{MARK_FILE, VERSION};
use super::credentials::KEY_FILE;
use super::data_dir::{DATABASE_FILE, DataDir, private_file, sync_file_system};
use super::options::location;
use super::transfer::{self, CREDENTIALS, Places, RESTORED};
use crate::client::config::DEFAULT_DATA_DIR;
use crate::client::output::{emit, note};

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
    let (from, shown) = (&options.backup, options.backup.display());
    let mark = fs::read_to_string(from.join(MARK_FILE));
    let mark = mark.with_context(|| format!("{shown} is not a finished backup"))?;
    ensure!(mark == VERSION, "{shown} was made by a newer Hibernal; upgrade this one");
    let is_empty = fs::read_dir(&options.data_dir).map_or(true, |mut entries| entries.next().is_none());
    ensure!(is_empty, "{} is not empty; choose another --data-dir", options.data_dir.display());
    let dir = DataDir::claim(&options.data_dir)?;
    let summary = tokio::runtime::Runtime::new()?.block_on(fill(&options, &dir));
    emit(
        summary
            .with_context(|| format!("cannot restore; empty {} before trying again", dir.path.display()))?,
    )
}

async fn fill(options: &RestoreOptions, dir: &DataDir) -> Result<String> {
    let (from, scratch) = (&options.backup, dir.scratch()?);
    hibernal_sandbox::doctor::check_holds_layers(&dir.path)?;
    let storage = options.storage.clone().map_or_else(|| dir.default_storage(), Ok)?;
    let records = transfer::working_copy(from, scratch.path()).await.context("cannot read the database")?;
    let snapshots = transfer::prepare(&records).await?;
    let places =
        Places::new(&storage, format!("{RESTORED}{:016x}", fastrand::u64(..)), &records.all().await?);
    note(format_args!("copying {} snapshots", snapshots.len()));
    transfer::copy_snapshots(from, &from.join(KEY_FILE), &records, &snapshots, &places).await?;
    note(format_args!("copying runtimes and unpacking images"));
    let images = hibernal_node::restore(from, &dir.path)?;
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
