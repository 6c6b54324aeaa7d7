//! Finding or obtaining a fit `runsc`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, iter};

use anyhow::{Context, Result};
use hibernal_sandbox::runsc::check_fit;

use super::options::HostOptions;

/// `scripts/lib/setup.sh` pins the same release.
pub const RELEASE: &str = "20260622";
const SHA256: &str = if cfg!(target_arch = "aarch64") {
    "62eee121f8c188e347c428acc96f111568ede3be37b906046b6f28bbe2cc40c0"
} else {
    "f18a948bf9c8bbb54eb998549a3a8d719a1c7de2efbe8fdd2ff0ee5fecd06f19"
};
const OTHER_WAYS: &str = "install gVisor's 2026 release (https://gvisor.dev/docs/user_guide/install/), or build it with \
    `CGO_ENABLED=0 go install gvisor.dev/gvisor/runsc@v0.0.0-20260709014902-8ed0c00a3f90`, and pass --runsc PATH";

pub enum Search {
    Found(PathBuf),
    /// With what was wrong with each that was seen.
    NoneFit(Vec<anyhow::Error>),
}

impl Search {
    pub async fn obtain(self, data_dir: &Path) -> Result<PathBuf> {
        match self {
            Self::Found(runsc) => Ok(runsc),
            Self::NoneFit(_) => download(data_dir).await,
        }
    }
}

/// It fails only for a binary that the user named.
pub fn search(options: &HostOptions) -> Result<Search> {
    if let Some(named) = &options.runsc {
        let named =
            named.canonicalize().with_context(|| format!("cannot find runsc at {}", named.display()))?;
        return check_fit(&named)
            .map(|()| Search::Found(named))
            .map_err(|unfit| anyhow::anyhow!("{unfit:#}; {OTHER_WAYS}"));
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).filter(|dir| dir.is_absolute()).map(|dir| dir.join("runsc"));
    let places = on_path.chain(iter::once(downloaded(&options.data_dir))).chain(last_used(&options.data_dir));
    let mut unfit = Vec::new();
    for candidate in places.filter(|candidate| candidate.is_file()) {
        match check_fit(&candidate) {
            Ok(()) => return Ok(Search::Found(candidate.canonicalize()?)),
            Err(why) => unfit.push(why),
        }
    }
    Ok(Search::NoneFit(unfit))
}

async fn download(data_dir: &Path) -> Result<PathBuf> {
    let url = format!(
        "https://storage.googleapis.com/gvisor/releases/release/{RELEASE}/{}/runsc",
        env::consts::ARCH
    );
    tracing::info!("downloading gVisor {RELEASE}");
    fetch(&url, SHA256, downloaded(data_dir)).await.map_err(|error| anyhow::anyhow!("{error}; {OTHER_WAYS}"))
}

pub async fn fetch(url: &str, sha256: &str, file: PathBuf) -> Result<PathBuf> {
    hibernal_image::download(url, sha256, &file).await?;
    fs::set_permissions(&file, Permissions::from_mode(0o755))?;
    check_fit(&file).map(|()| file)
}

fn downloaded(data_dir: &Path) -> PathBuf {
    data_dir.join(format!("runsc-{RELEASE}"))
}

fn last_used(data_dir: &Path) -> Option<PathBuf> {
    hibernal_sandbox::Runtimes::newest_runsc(&data_dir.join(hibernal_node::RUNTIMES_DIR))
}
