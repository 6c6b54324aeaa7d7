//! Unmounting what a killed worker Pod has left on its Node, where no node returns to its directory.

use std::fs::{self, File};
use std::path::Path;

use anyhow::Result;
use hibernal_sandbox::create_private_dir;

use super::{SWEEP_PERIOD, Volumes};

/// Locked for as long as the directory's node lives. A directory with none is never touched.
const CLAIM: &str = "claim";

/// Claims `own`, for as long as the result lives.
pub fn keep_sweeping(own: &Path) -> Result<impl Future<Output = ()> + use<>> {
    let (claim, parent) = (claim(own)?, own.parent().unwrap_or(own).to_owned());
    Ok(async move {
        let _claim = claim;
        loop {
            sweep(&parent).await;
            tokio::time::sleep(SWEEP_PERIOD).await;
        }
    })
}

fn claim(dir: &Path) -> Result<File> {
    create_private_dir(dir)?;
    let claim = File::create(dir.join(CLAIM))?;
    claim.lock()?;
    Ok(claim)
}

async fn sweep(parent: &Path) {
    for dir in fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let Ok(claim) = File::open(dir.join(CLAIM)) else { continue };
        if claim.try_lock().is_ok()
            && let Err(error) = empty(&dir).await
        {
            tracing::warn!("cannot unmount what was left in {}: {error:#}", dir.display());
        }
    }
}

async fn empty(dir: &Path) -> Result<()> {
    let volumes = Volumes::new(dir.into());
    for (uid, _) in volumes.list()? {
        volumes.unmount_all(&uid).await?;
    }
    fs::remove_file(dir.join(CLAIM))?;
    Ok(fs::remove_dir(dir)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_directory_of_a_node_that_has_gone_is_emptied() {
        let parent = tempfile::tempdir().unwrap();
        let dirs = ["gone", "alive", "unclaimed"].map(|name| parent.path().join(name));
        let places = dirs.each_ref().map(|dir| dir.join(format!("{}.data", uuid::Uuid::nil())));
        places.iter().for_each(|place| fs::create_dir_all(place.join("staging")).unwrap());
        drop(claim(&dirs[0]).unwrap());
        let _alive = claim(&dirs[1]).unwrap();
        sweep(parent.path()).await;
        assert_eq!([&dirs[0], &places[1], &places[2]].map(|it| it.exists()), [false, true, true]);
    }
}
