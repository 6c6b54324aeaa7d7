//! Copying an installation's records and snapshots, for `migrate`, `backup` and `restore`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use hibernal_api::ate;
use hibernal_api::location::{Location, Service};
use hibernal_api::node::SnapshotRef;
use hibernal_control::KeyFile;
use hibernal_snapshot::Transplant;
use hibernal_store::{ActorRecord, Record, Store, TemplateRecord};

use super::credentials::{CA_FILE, CA_KEY_FILE, KEY_FILE, TOKEN_FILE};
use super::data_dir::{DATABASE_FILE, Readers};
use crate::client::output::note;

pub const CREDENTIALS: [(&str, Readers); 4] = [
    (CA_KEY_FILE, Readers::Root),
    (CA_FILE, Readers::Anyone),
    (TOKEN_FILE, Readers::Operator),
    (KEY_FILE, Readers::Root),
];
/// Each holds a pack in memory.
pub const AT_ONCE: usize = 4;
/// How the name of a restore's folder begins.
pub const RESTORED: &str = "restored-";
const ATESPACES: &str = "/atespaces/";

pub fn require_installation(path: &Path) -> Result<()> {
    let shown = path.display();
    let is_there = path.join(DATABASE_FILE).try_exists().with_context(|| format!("cannot read {shown}"))?;
    ensure!(is_there, "{shown} holds no installation; name one with --data-dir");
    Ok(())
}

/// Opening the original would upgrade its format, past what the old program reads.
pub async fn working_copy(data_dir: &Path, scratch: &Path) -> Result<Store> {
    for name in [DATABASE_FILE.to_owned(), format!("{DATABASE_FILE}-wal")] {
        if data_dir.join(&name).exists() {
            fs::copy(data_dir.join(&name), scratch.join(&name))?;
        }
    }
    Ok(Store::open(&scratch.join(DATABASE_FILE)).await?)
}

/// Makes the records what the copy should start from, and returns the URI of each snapshot, by its id.
pub async fn prepare(records: &Store) -> Result<BTreeMap<String, String>> {
    for actor in records.actors_uploading().await? {
        let upload =
            |it: &mut ActorRecord| it.status_mut().snapshots.iter_mut().for_each(ate::Snapshot::set_durable);
        records.update(&actor, None, upload).await?;
    }
    // The copy starts an unfinished build again.
    for template in records.all::<TemplateRecord>().await?.iter().filter(|it| it.candidate.is_some()) {
        records.update(template, None, |it| it.candidate = None).await?;
    }
    while let garbage = records.garbage().await?
        && !garbage.is_empty()
    {
        records.forget_all_garbage(&garbage).await?;
    }
    held_snapshots(records).await
}

async fn held_snapshots(records: &Store) -> Result<BTreeMap<String, String>> {
    async fn of<R: Record>(records: &Store) -> Result<Vec<(String, String)>> {
        let holders = records.all::<R>().await?;
        Ok(holders.iter().flat_map(R::held_snapshots).map(|it| (it.uuid.clone(), it.uri().into())).collect())
    }
    let held = [
        of::<ActorRecord>(records).await?,
        of::<TemplateRecord>(records).await?,
        of::<ate::Tag>(records).await?,
    ];
    Ok(held.into_iter().flatten().collect())
}

/// Puts the copies' keys on record, and returns the names of the runtimes that they need.
pub async fn copy_snapshots(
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
        stream::iter(snapshots).map(copy).buffer_unordered(AT_ONCE).try_collect().await?;
    records.rewrap(&rekeyed).await?;
    let names: BTreeSet<_> = runtimes.iter().flatten().flat_map(|id| id.names()).collect();
    Ok(names.into_iter().collect())
}

/// Where things go. A template's own bucket was chosen for a reason, so its snapshots stay in it.
pub struct Places {
    storage: String,
    /// Under each place, so that no copy has its original's name.
    folder: String,
    own_buckets: BTreeSet<String>,
    /// Templates' own directories, which other machines cannot be expected to have.
    given_up: BTreeSet<String>,
}

impl Places {
    pub fn new(storage: &str, folder: String, templates: &[TemplateRecord]) -> Self {
        let own = templates
            .iter()
            .filter_map(|it| Some(it.template.snapshot_config.as_ref()?.storage_location.clone()));
        let (given_up, own_buckets) = (own.filter(|url| !url.is_empty()))
            .partition(|url| url.parse::<Location>().is_ok_and(|it| it.service == Service::Files));
        Self { storage: storage.into(), folder, own_buckets, given_up }
    }

    pub fn tell_what_was_given_up(&self) {
        for place in &self.given_up {
            note(format_args!("templates that kept their snapshots in {place} now use {}", self.storage));
        }
    }

    /// For a snapshot, an object or a template's own location.
    pub fn moved(&self, uri: &str) -> String {
        match split_place(uri) {
            _ if self.given_up.contains(uri) => String::new(),
            Some((place, rest)) if !self.own_buckets.contains(uri) => {
                // It may be in the folder of an earlier restore.
                let above =
                    place.rsplit_once('/').filter(|it| it.1.starts_with(RESTORED)).map_or(place, |it| it.0);
                let own =
                    self.own_buckets.iter().find(|it| [place, above].contains(&it.trim_end_matches('/')));
                format!(
                    "{}/{}{ATESPACES}{rest}",
                    own.unwrap_or(&self.storage).trim_end_matches('/'),
                    self.folder
                )
            }
            _ => uri.into(),
        }
    }
}

/// What comes before and after [`ATESPACES`], which an atespace's name or the place's path may repeat.
fn split_place(uri: &str) -> Option<(&str, &str)> {
    uri.rmatch_indices('/').find_map(|(at, _)| {
        let rest = uri[at..].strip_prefix(ATESPACES)?;
        matches!(rest.split('/').nth(1)?, "actors" | "tags").then_some((&uri[..at], rest))
    })
}
