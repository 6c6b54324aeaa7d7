//! `migrate`: copies a stopped installation to a cluster's database and storage.
//!
//! The source is only read, and every object gets a new name, even in the same bucket. So the two never
//! share an object that either could collect. The records go last and in one transaction, so a run that
//! fails leaves the database empty.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hibernal_api::ate::{self, ActorState};
use hibernal_storage::Depot;
use hibernal_store::{ActorRecord, Record, Store};

use super::credentials::{Credentials, KEY_FILE};
use super::data_dir::{DataDir, Readers};
use super::options::location;
use super::transfer::{CREDENTIALS, Places, copy_snapshots, prepare, require_installation, working_copy};
use crate::client::config::DEFAULT_DATA_DIR;
use crate::client::output::{emit, note};

const FOLDER: &str = "migrated";
/// A second run would seal the manifests under keys that the first one's database lacks.
const FINISHED: &str = "migrated/finished";
const TIDY_STOP: &str = "start `hibernal up` once more, and stop it with SIGTERM or Ctrl-C";

#[derive(clap::Args)]
pub struct MigrateOptions {
    /// The stopped installation, which is left as it is
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,
    /// Its master key [default: DIR/snapshot.keys]
    #[arg(long, value_name = "PATH")]
    key_file: Option<PathBuf>,
    /// An empty PostgreSQL database
    #[arg(long, value_name = "URL", env = "HIBERNAL_DATABASE_URL", hide_env_values = true)]
    database: String,
    /// The cluster's storage, as an s3:, gs: or shared file: URL
    #[arg(long, value_name = "URL", value_parser = location)]
    storage: String,
    /// Where to put the CA, token and keys, in place of `hibernal init`
    #[arg(long, value_name = "DIR")]
    credentials_dir: PathBuf,
}

pub fn run(options: MigrateOptions) -> Result<()> {
    let dir = claim_stopped(&options.data_dir)?;
    let key_file = options.key_file.clone().unwrap_or_else(|| dir.path.join(KEY_FILE));
    let credentials = credentials_to_copy(&dir.path, &key_file, &options.credentials_dir)?;
    let scratch = dir.scratch()?;
    tokio::runtime::Runtime::new()?.block_on(async {
        let target = Store::connect(&options.database).await.context("cannot open the new database")?;
        ensure!(target.is_empty().await?, "the new database is not empty; give one that nothing has used");
        let depot = Depot::new(&options.storage);
        ensure!(
            !depot.has(FINISHED).await?,
            "an installation has been moved to {} already; choose another --storage, or if nothing uses that \
             copy, delete {}",
            options.storage,
            depot.uri(FINISHED)
        );

        let records = working_copy(&dir.path, scratch.path()).await.context("cannot read the database")?;
        leave_machine(&records).await?;
        let snapshots = prepare(&records).await?;
        let places = Places::new(&options.storage, FOLDER.into(), &records.all().await?);
        note(format_args!("copying {} snapshots", snapshots.len()));
        let runtimes = copy_snapshots(&dir.path, &key_file, &records, &snapshots, &places).await?;
        note(format_args!("copying runtimes and imported images"));
        let images = hibernal_node::share_installation(&dir.path, &options.storage, &runtimes).await?;
        if !credentials.is_empty() {
            let shared = DataDir::claim(&options.credentials_dir)?;
            credentials
                .iter()
                .try_for_each(|(name, text, readers)| shared.write(name, text, *readers).map(drop))?;
        }
        records.copy_to(&target, &|uri| places.moved(uri)).await.context("cannot fill the new database")?;

        if let Err(error) = depot.put_note(FINISHED, &[]).await {
            note(format_args!("warning: nothing will stop another run from overwriting this one: {error}"));
        }
        places.tell_what_was_given_up();
        target.close().await;
        emit(format!(
            "Copied every record, {} snapshots and {images} imported images. {} is as it was; do not run it \
             beside the cluster, or each actor would run twice.\n",
            snapshots.len(),
            dir.path.display()
        ))
    })
}

fn claim_stopped(path: &Path) -> Result<DataDir> {
    let shown = path.display();
    require_installation(path)?;
    let dir = DataDir::claim(path)?;
    let has_sandboxes = fs::read_dir(path.join("sandboxes")).is_ok_and(|mut left| left.next().is_some());
    ensure!(!has_sandboxes, "{shown} still has sandboxes; {TIDY_STOP}");
    Ok(dir)
}

/// Those that `to` lacks. It may have no others.
fn credentials_to_copy(
    from: &Path,
    key_file: &Path,
    to: &Path,
) -> Result<Vec<(&'static str, String, Readers)>> {
    Credentials::read(from)?;
    let mut lacking = Vec::new();
    for (name, readers) in CREDENTIALS {
        let (old, new) = (if name == KEY_FILE { key_file.into() } else { from.join(name) }, to.join(name));
        let text = fs::read_to_string(&old).with_context(|| format!("cannot read {}", old.display()))?;
        match fs::read_to_string(&new) {
            Ok(found) if found == text => {}
            Ok(_) => bail!("{} is another installation's; give an empty --credentials-dir", new.display()),
            Err(error) if error.kind() == ErrorKind::NotFound => lacking.push((name, text, readers)),
            Err(error) => return Err(error).with_context(|| format!("cannot read {}", new.display())),
        }
    }
    Ok(lacking)
}

/// A cluster has no built-in worker, so no actor may be on it.
async fn leave_machine(records: &Store) -> Result<()> {
    for actor in records.all::<ActorRecord>().await? {
        let (name, state) = (actor.reference(), actor.state());
        ensure!(
            matches!(state, ActorState::Suspended | ActorState::Crashed),
            "actor {}/{} is {}; {TIDY_STOP}",
            name.atespace,
            name.name,
            state.as_str_name().trim_start_matches("ACTOR_STATE_")
        );
    }
    for worker in records.all::<ate::Worker>().await? {
        if worker.metadata().name == hibernal_control::BUILT_IN_WORKER {
            records.delete(&worker).await?;
        }
    }
    Ok(())
}
