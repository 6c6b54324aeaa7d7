//! What a cluster's nodes share through storage beside snapshots: imported images and runtimes.
//!
//! ```text
//! runtimes/NAME           a bundle: one program's directory
//! runtimes/NAME.retired   a note, without which a program that is missing is a fault and not a choice
//! ```

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hibernal_api::node::SnapshotRef;
use hibernal_api::weak_map::WeakMap;
use hibernal_image::ImageStore;
use hibernal_sandbox::{RuntimeId, Runtimes, blocking};
use hibernal_storage::{Bundle, Depot, Error};
use tokio::sync::{Mutex, watch};

use crate::machine::Machine;
use crate::{IMAGES_DIR, LocalNode, RUNTIMES_DIR};

const FOLDER: &str = "runtimes";
/// For the reply to a registration, which a call can overtake.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Shared {
    place: watch::Sender<Place>,
    /// One transfer of a program at a time.
    turns: WeakMap<String, Mutex<()>>,
}

#[derive(Clone, Default)]
enum Place {
    /// There is no other node.
    #[default]
    Nowhere,
    Awaited,
    At(String, Depot),
}

impl LocalNode {
    /// Makes it one of a cluster, whose storage it has yet to be told.
    pub fn await_storage(&self) {
        self.machine.shared.place.send_replace(Place::Awaited);
    }

    /// From now on imported images and runtimes are kept under `url`. It may be repeated.
    pub fn use_storage(&self, url: &str) {
        let place = &self.machine.shared.place;
        if !matches!(&*place.borrow(), Place::At(known, _) if known == url) {
            place.send_replace(Place::At(url.into(), Depot::new(url)));
        }
    }
}

impl Machine {
    pub async fn depot(&self) -> Result<Option<Depot>, Error> {
        let mut place = self.shared.place.subscribe();
        let _ = tokio::time::timeout(PATIENCE, place.wait_for(|it| !matches!(it, Place::Awaited))).await;
        match place.borrow().clone() {
            Place::Nowhere => Ok(None),
            Place::At(_, depot) => Ok(Some(depot)),
            Place::Awaited => Err(Error::Unreachable {
                uri: "storage".into(),
                cause: "this node has not registered".into(),
            }),
        }
    }

    pub async fn all_images(&self) -> Result<ImageStore, Error> {
        Ok(self.images.sharing(self.depot().await?))
    }

    /// Puts into storage the programs that restore this snapshot's memory. Storage is asked each time,
    /// since another node may have retired one meanwhile.
    pub async fn publish_runtime_of(&self, snapshot: &SnapshotRef) -> Result<()> {
        let Some(depot) = self.depot().await? else { return Ok(()) };
        let Some(id) = crate::fit::saved_with(self.vault.open(snapshot).await?.manifest()) else {
            return Ok(());
        };
        let publish_one = async |name: String| {
            if let Some(path) = self.runtimes.path(&name)
                && !depot.has(&bundle(&name)).await?
            {
                let turn = self.shared.turns.get_or(name.clone(), Mutex::default);
                let _turn = turn.lock().await;
                if !depot.has(&bundle(&name)).await? {
                    publish(&depot, &name, &path).await?;
                }
            }
            anyhow::Ok(())
        };
        let [runsc, guest] = id.names();
        tokio::try_join!(publish_one(runsc), publish_one(guest)).map(drop)
    }

    /// Afterwards the node has the runtime, unless that has been retired.
    pub async fn fetch_runtime(self: &Arc<Self>, id: &RuntimeId) -> Result<()> {
        if self.runtimes.find(id).is_some() {
            return Ok(());
        }
        let Some(depot) = self.depot().await? else {
            let mut absent = id.names().into_iter().filter(|name| self.runtimes.path(name).is_none());
            return absent.try_for_each(|name| self.require_retired(&name));
        };
        for name in id.names() {
            let turn = self.shared.turns.get_or(name.clone(), Mutex::default);
            let _turn = turn.lock().await;
            if self.runtimes.path(&name).is_none() {
                self.fetch(&depot, &name)
                    .await
                    .with_context(|| format!("cannot fetch the runtime {name}"))?;
            }
        }
        Ok(())
    }

    /// For one that a machine by itself does not have.
    pub fn require_retired(&self, name: &str) -> Result<()> {
        if self.runtimes.was_retired(name) { Ok(()) } else { lost(format!("the runtime {name}")) }
    }

    async fn fetch(self: &Arc<Self>, depot: &Depot, name: &str) -> Result<()> {
        let Some(stored) = unless_retired(depot, name).await? else { return Ok(()) };
        let (staged, paths) = (self.runtimes.stage()?, stored.paths());
        for (place, path) in paths.iter().enumerate() {
            fs::create_dir_all(staged.path().join(path.rsplit_once('/').unwrap_or_default().0))?;
            if !path.ends_with('/') {
                stored.copy(place, File::create_new(staged.path().join(path))?, &|_| ()).await?;
            }
        }
        let (machine, name) = (self.clone(), name.to_owned());
        if !blocking(move || machine.runtimes.admit(&name, staged.path(), &paths)).await? {
            bail!(Error::Damaged { uri: stored.uri().into(), how: "it does not have that digest" });
        }
        Ok(())
    }

    /// Those here and those in storage.
    pub async fn runtime_names(&self) -> Result<Vec<String>> {
        let mut names = self.runtimes.names();
        if let Some(depot) = self.depot().await? {
            names.extend(depot.bundles_in(FOLDER).await?);
        }
        names.sort();
        names.dedup();
        Ok(names)
    }

    pub async fn retire_stored_runtime(&self, name: &str) -> Result<()> {
        let Some(depot) = self.depot().await? else { return Ok(()) };
        depot.put_note(&retirement(name), &[]).await?;
        Ok(depot.remove(FOLDER, name).await?)
    }
}

/// Copies a stopped server's imported images to a cluster's storage, and those of its runtimes that
/// snapshots need, and reads them back. Returns how many images there were.
pub async fn share_installation(data_dir: &Path, storage: &str, runtimes: &[String]) -> Result<usize> {
    let depot = Depot::new(storage);
    for name in runtimes {
        let path = data_dir.join(RUNTIMES_DIR).join(name);
        if !path.exists() {
            depot.put_note(&retirement(name), &[]).await?;
            continue;
        }
        publish(&depot, name, &path).await?;
        read_back(&depot, name).await?;
    }
    let images = ImageStore::open(&data_dir.join(IMAGES_DIR), Default::default())?;
    Ok(images.publish_imported(depot).await?)
}

/// Reads all of a program, unless it has been retired.
pub async fn read_back(depot: &Depot, name: &str) -> Result<()> {
    let Some(stored) = unless_retired(depot, name).await? else { return Ok(()) };
    for place in 0..stored.paths().len() {
        stored.copy(place, std::io::sink(), &|_| ()).await?;
    }
    Ok(())
}

async fn unless_retired(depot: &Depot, name: &str) -> Result<Option<Bundle>> {
    match depot.bundle(&bundle(name)).await? {
        None if !depot.has(&retirement(name)).await? => lost(depot.uri(&bundle(name))),
        found => Ok(found),
    }
}

fn lost<T>(uri: String) -> Result<T> {
    Err(Error::Missing { uri }).context("restore it, or retire it to wake without memory")
}

async fn publish(depot: &Depot, name: &str, path: &Path) -> Result<()> {
    let (owned_name, owned_path) = (name.to_owned(), path.to_owned());
    let put = async {
        let paths = blocking(move || Runtimes::contents(&owned_name, &owned_path)).await?;
        anyhow::Ok(depot.put_bundle(&bundle(name), path, &paths).await?)
    };
    put.await.with_context(|| format!("cannot store the runtime {name}"))
}

fn bundle(name: &str) -> String {
    format!("{FOLDER}/{name}")
}

fn retirement(name: &str) -> String {
    format!("{FOLDER}/{name}.retired")
}
