//! A `runsc` that is named by its URL and digest, as in a SandboxConfig.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};

use super::runsc::{self, Search};

const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

#[derive(Clone)]
pub struct Asset {
    architecture: String,
    sha256: String,
    url: String,
}

impl FromStr for Asset {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text.splitn(3, ',').map(String::from).collect::<Vec<_>>().try_into();
        let [architecture, sha256, url]: [String; 3] = parts.ok().context("write it as ARCH,SHA256,URL")?;
        ensure!(matches!(&*architecture, "amd64" | "arm64"), "the architecture is amd64 or arm64");
        ensure!(hex::decode(&sha256).is_ok_and(|it| it.len() == 32), "the digest is 64 hexadecimal digits");
        Ok(Self { architecture, sha256: sha256.to_ascii_lowercase(), url })
    }
}

/// The one of `assets` for this machine, which is downloaded unless it is what was `found`.
pub async fn obtain(assets: &[Asset], found: Search, data_dir: &Path) -> Result<PathBuf> {
    if assets.is_empty() {
        return found.obtain(data_dir).await;
    }
    let asset = assets.iter().find(|it| it.architecture == ARCHITECTURE);
    let Asset { sha256, url, .. } = asset.with_context(|| format!("no --gvisor is for {ARCHITECTURE}"))?;
    let is_it =
        |file: &Path| std::fs::read(file).is_ok_and(|it| hex::encode(digest(&SHA256, &it)) == *sha256);
    match found {
        Search::Found(runsc) if is_it(&runsc) => Ok(runsc),
        _ => runsc::fetch(url, sha256, data_dir.join(format!("runsc-{sha256}"))).await,
    }
}
