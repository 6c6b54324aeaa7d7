//! `backup`: a copy of one machine's installation that needs nothing else, made while its server runs.
//!
//! It is laid out as a data directory all of whose objects are in the outbox. Collection is held off from
//! before the database is copied, so every object that the copy names stays until it has been copied too.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use hibernal_api::node::SnapshotRef;
use hibernal_control::KeyFile;
use hibernal_snapshot::Originals;
use hibernal_store::{Store, TemplateRecord};

use super::credentials::KEY_FILE;
use super::data_dir::{BACKUP_LOCK_FILE, DATABASE_FILE, private_file};
use super::inventory;
use super::transfer::{self, AT_ONCE, CREDENTIALS};
use crate::client::config::DEFAULT_DATA_DIR;
use crate::client::output::{emit, note};

const FIND_DAMAGE: &str = "`hibernal check` names what is damaged";

#[derive(clap::Args)]
pub struct BackupOptions {
    /// A directory to make. It will hold the keys, so keep it as safe as the server
    #[arg(value_name = "BACKUP")]
    backup: PathBuf,
    /// The installation, running or not
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
    /// Its master key [default: DIR/snapshot.keys]
    #[arg(long, value_name = "PATH")]
    key_file: Option<PathBuf>,
}

pub fn run(options: BackupOptions) -> Result<()> {
    let (from, to) = (&options.data_dir, &options.backup);
    transfer::require_installation(from)?;
    let lock = private_file(&from.join(BACKUP_LOCK_FILE)).and_then(|file| file.lock().map(|()| file));
    let _no_collection = lock.with_context(|| format!("cannot lock {}", from.display()))?;
    let made = DirBuilder::new().mode(0o700).create(to);
    made.with_context(|| format!("cannot make {}, which must not exist yet", to.display()))?;
    let summary = tokio::runtime::Runtime::new()?.block_on(fill(&options));
    emit(summary.inspect_err(|_| _ = fs::remove_dir_all(to))?)
}

async fn fill(BackupOptions { backup: to, data_dir: from, key_file }: &BackupOptions) -> Result<String> {
    let database = to.join(DATABASE_FILE);
    private_file(&database)?;
    Store::copy_file(&from.join(DATABASE_FILE), &database).await.context("cannot copy the database")?;
    for (name, _) in CREDENTIALS {
        let file = key_file.clone().filter(|_| name == KEY_FILE).unwrap_or_else(|| from.join(name));
        fs::copy(&file, to.join(name)).with_context(|| format!("cannot copy {}", file.display()))?;
    }
    let records = Store::open(&database).await?;
    let (snapshots, bytes) = copy_snapshots(&records, from, to).await?;
    let templates = records.all::<TemplateRecord>().await?;
    let mut runtimes = BTreeSet::new();
    for id in &snapshots {
        runtimes.extend(records.runtimes_of(id).await?);
    }
    records.close().await;

    note(format_args!("copying runtimes and images"));
    let in_use = templates.iter().flat_map(|it| it.template.image_references()).map(String::from);
    let images = hibernal_node::back_up(from, &runtimes, &in_use.collect(), to);
    let images = images.with_context(|| format!("cannot copy a runtime or an image ({FIND_DAMAGE})"))?;
    for image in &images.lacking {
        note(format_args!("warning: {image} is not stored, so a restore will need its registry"));
    }
    inventory::write(to).with_context(|| format!("cannot finish {}", to.display()))?;
    Ok(format!(
        "Backed up every record, {} snapshots ({} MiB) and {} images to {}.\n",
        snapshots.len(),
        bytes.div_ceil(1 << 20),
        images.copied,
        to.display()
    ))
}

/// Reads each copy back. Returns the snapshots' ids, and how many bytes they have.
async fn copy_snapshots(records: &Store, from: &Path, to: &Path) -> Result<(Vec<String>, u64)> {
    let ring = KeyFile::open(&to.join(KEY_FILE), records).await;
    let ring = ring.context("the key file does not fit the database; if it was being rotated, try again")?;
    let snapshots = transfer::prepare(records).await?;
    note(format_args!("copying {} snapshots", snapshots.len()));
    let (mut copied, mut work) = (BTreeSet::new(), Vec::new());
    for (id, uri) in &snapshots {
        let record = records.snapshot(id).await?.with_context(|| format!("snapshot {id} has no key"))?;
        let mut objects = records.objects_of(id).await?;
        objects.retain(|object| copied.insert(object.clone()));
        work.push((SnapshotRef { uri: uri.clone(), key: ring.unwrap(&record)? }, objects));
    }
    let (originals, copies) = (Originals::new(from), Originals::new(to));
    let each = stream::iter(&copied).map(|uri| originals.copy_to(&copies, uri)).buffer_unordered(AT_ONCE);
    let bytes = each.try_fold(0, async |sum, bytes| Ok(sum + bytes)).await;
    let bytes = bytes.with_context(|| format!("cannot copy a snapshot ({FIND_DAMAGE})"))?;
    for (snapshot, objects) in &work {
        if let Some(problem) = copies.check(snapshot, objects).await?.values().find(|it| !it.is_empty()) {
            bail!("{problem}; {FIND_DAMAGE}");
        }
    }
    Ok((snapshots.into_keys().collect(), bytes))
}
