//! `migrate`: copies a stopped installation to a cluster's database and storage.
//!
//! The source is only read, and every object gets a new name, even in the same bucket. So the two never
//! share an object that either could collect. The records go last and in one transaction, so a run that
//! fails leaves the database empty.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use hibernal_api::ate::{self, ActorState};
use hibernal_api::location::{Location, Service};
use hibernal_api::node::SnapshotRef;
use hibernal_control::KeyFile;
use hibernal_snapshot::Transplant;
use hibernal_storage::Depot;
use hibernal_store::{ActorRecord, Record, Store, TemplateRecord};

use super::credentials::{CA_FILE, CA_KEY_FILE, Credentials, KEY_FILE, TOKEN_FILE};
use super::data_dir::{DATABASE_FILE, DataDir, Readers};
use super::options::location;
use crate::client::config::DEFAULT_DATA_DIR;
use crate::client::output::{emit, note};

const FOLDER: &str = "migrated";
/// A second run would seal the manifests under keys that the first one's database lacks.
const FINISHED: &str = "migrated/finished";
const ATESPACES: &str = "/atespaces/";
const SNAPSHOTS_AT_ONCE: usize = 4;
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
    let scratch =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(&dir.path)?;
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
        let snapshots = prepare(&records).await?;
        let places = Places::new(&options.storage, &records.all().await?);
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
        for place in &places.given_up {
            note(format_args!("templates that kept their snapshots in {place} now use {}", options.storage));
        }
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
    let is_there = path.join(DATABASE_FILE).try_exists().with_context(|| format!("cannot read {shown}"))?;
    ensure!(is_there, "{shown} holds no installation; name one with --data-dir");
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
    let files = [
        (CA_KEY_FILE, Readers::Root),
        (CA_FILE, Readers::Anyone),
        (TOKEN_FILE, Readers::Operator),
        (KEY_FILE, Readers::Root),
    ];
    let mut lacking = Vec::new();
    for (name, readers) in files {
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

/// Opening the original would upgrade its format, past what the old program reads.
async fn working_copy(data_dir: &Path, scratch: &Path) -> Result<Store> {
    for name in [DATABASE_FILE.to_owned(), format!("{DATABASE_FILE}-wal")] {
        if data_dir.join(&name).exists() {
            fs::copy(data_dir.join(&name), scratch.join(&name))?;
        }
    }
    Ok(Store::open(&scratch.join(DATABASE_FILE)).await?)
}

/// Makes the records what the cluster should start from. Returns the URI of each snapshot, by its id.
async fn prepare(records: &Store) -> Result<BTreeMap<String, String>> {
    let mut snapshots = BTreeMap::new();
    let mut list = |held: Vec<&ate::Snapshot>| {
        snapshots.extend(held.into_iter().map(|it| (it.uuid.clone(), it.uri().to_owned())));
    };
    for mut actor in records.all::<ActorRecord>().await? {
        let (name, state) = (actor.reference(), actor.state());
        ensure!(
            matches!(state, ActorState::Suspended | ActorState::Crashed),
            "actor {}/{} is {}; {TIDY_STOP}",
            name.atespace,
            name.name,
            state.as_str_name().trim_start_matches("ACTOR_STATE_")
        );
        if !actor.snapshots().iter().all(ate::Snapshot::is_durable) {
            let upload = |it: &mut ActorRecord| {
                it.status_mut().snapshots.iter_mut().for_each(ate::Snapshot::set_durable)
            };
            actor = records.update(&actor, None, upload).await?;
        }
        list(actor.held_snapshots());
    }
    for mut template in records.all::<TemplateRecord>().await? {
        // The cluster starts an unfinished build again.
        if template.candidate.is_some() {
            template = records.update(&template, None, |it| it.candidate = None).await?;
        }
        list(template.held_snapshots());
    }
    records.all::<ate::Tag>().await?.iter().for_each(|tag| list(tag.held_snapshots()));
    for worker in records.all::<ate::Worker>().await? {
        if worker.metadata().name == hibernal_control::BUILT_IN_WORKER {
            records.delete(&worker).await?;
        }
    }
    while let garbage = records.garbage().await?
        && !garbage.is_empty()
    {
        records.forget_all_garbage(&garbage).await?;
    }
    Ok(snapshots)
}

/// Puts the copies' keys on record, and returns the names of the runtimes that they need.
async fn copy_snapshots(
    data_dir: &Path,
    key_file: &Path,
    records: &Store,
    snapshots: &BTreeMap<String, String>,
    places: &Places,
) -> Result<Vec<String>> {
    let ring = KeyFile::open(key_file, records).await?;
    let moved = |uri: &str| places.moved(uri);
    let transplant = Transplant::new(data_dir, &moved);
    let copy = async |(id, uri): (&String, &String)| {
        ensure!(moved(uri) != *uri, "{uri} would be overwritten; choose another --storage");
        let record = records.snapshot(id).await?.with_context(|| format!("snapshot {id} has no key"))?;
        let snapshot = SnapshotRef { uri: uri.clone(), key: ring.unwrap(&record)? };
        let manifest = transplant.copy(&snapshot).await.with_context(|| format!("cannot copy {uri}"))?;
        let rekeyed = ring.wrap(id, &record.atespace, &transplant.new_key(&snapshot.key));
        Ok((rekeyed, hibernal_node::saved_with(&manifest)))
    };
    let (rekeyed, runtimes): (Vec<_>, Vec<Option<hibernal_sandbox::RuntimeId>>) =
        stream::iter(snapshots).map(copy).buffer_unordered(SNAPSHOTS_AT_ONCE).try_collect().await?;
    records.rewrap(&rekeyed).await?;
    let names: BTreeSet<_> = runtimes.iter().flatten().flat_map(|id| id.names()).collect();
    Ok(names.into_iter().collect())
}

/// Where things go. A template's own bucket was chosen for a reason, so its snapshots stay in it.
struct Places {
    storage: String,
    own_buckets: BTreeSet<String>,
    /// Templates' own directories, which other machines cannot be expected to have.
    given_up: BTreeSet<String>,
}

impl Places {
    fn new(storage: &str, templates: &[TemplateRecord]) -> Self {
        let own = templates
            .iter()
            .filter_map(|it| Some(it.template.snapshot_config.as_ref()?.storage_location.clone()));
        let (given_up, own_buckets) = (own.filter(|url| !url.is_empty()))
            .partition(|url| url.parse::<Location>().is_ok_and(|it| it.service == Service::Files));
        Self { storage: storage.into(), own_buckets, given_up }
    }

    /// For a snapshot, an object or a template's own location.
    fn moved(&self, uri: &str) -> String {
        match uri.rsplit_once(ATESPACES) {
            _ if self.given_up.contains(uri) => String::new(),
            Some((place, rest)) if !self.own_buckets.contains(uri) => {
                let own = self.own_buckets.iter().find(|it| it.trim_end_matches('/') == place);
                format!("{}/{FOLDER}{ATESPACES}{rest}", own.unwrap_or(&self.storage).trim_end_matches('/'))
            }
            _ => uri.into(),
        }
    }
}
