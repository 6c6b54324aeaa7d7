//! Obtaining a node's runtime, parts of which may be named by URL and digest, as in a SandboxConfig.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use hibernal_sandbox::RuntimeSource;

use super::microvm::{self, MicroVmAssets};
use super::options::{HostOptions, SandboxClass};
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

impl Asset {
    fn is_in(&self, file: &Path) -> bool {
        fs::read(file).is_ok_and(|it| hex::encode(digest(&SHA256, &it)) == self.sha256)
    }
}

#[derive(clap::Args, Default)]
pub struct Listed {
    /// The runsc to use on amd64 or arm64, which is downloaded unless it is the one that is installed
    #[arg(long, value_name = "ARCH,SHA256,URL")]
    gvisor: Vec<Asset>,
    #[command(flatten)]
    microvm: MicroVmAssets,
}

/// What can be known of the runtime before anything is written.
pub enum Found {
    Runsc(Search),
    MicroVm,
}

pub fn search(options: &HostOptions) -> Result<Found> {
    options.microvm.check_class(options.sandbox_class)?;
    match options.sandbox_class {
        SandboxClass::Gvisor => runsc::search(options).map(Found::Runsc),
        SandboxClass::Microvm => {
            options.microvm.check_virtualization().context("cannot run microVMs here").map(|_| Found::MicroVm)
        }
    }
}

impl Found {
    pub async fn obtain(
        self,
        options: &HostOptions,
        listed: &Listed,
        data_dir: &Path,
    ) -> Result<RuntimeSource> {
        let Self::Runsc(found) = self else {
            return microvm::obtain(options, &listed.microvm, data_dir).await.map(RuntimeSource::MicroVm);
        };
        Ok(RuntimeSource::Runsc(match (for_this_machine(&listed.gvisor, "gvisor")?, found) {
            (None, found) => found.obtain(data_dir).await?,
            (Some(asset), Search::Found(runsc)) if asset.is_in(&runsc) => runsc,
            (Some(Asset { sha256, url, .. }), _) => {
                runsc::fetch(url, sha256, data_dir.join(format!("runsc-{sha256}"))).await?
            }
        }))
    }
}

/// The one of `assets` for this machine, if there are any. It is downloaded once.
pub async fn fetch(assets: &[Asset], flag: &str, data_dir: &Path) -> Result<Option<PathBuf>> {
    let Some(asset) = for_this_machine(assets, flag)? else { return Ok(None) };
    let file = data_dir.join(format!("{flag}-{}", asset.sha256));
    if !asset.is_in(&file) {
        hibernal_image::download(&asset.url, &asset.sha256, &file).await?;
    }
    Ok(fs::set_permissions(&file, Permissions::from_mode(0o755)).map(|()| Some(file))?)
}

fn for_this_machine<'a>(assets: &'a [Asset], flag: &str) -> Result<Option<&'a Asset>> {
    let asset = assets.iter().find(|it| it.architecture == ARCHITECTURE);
    ensure!(asset.is_some() || assets.is_empty(), "no --{flag} is for {ARCHITECTURE}");
    Ok(asset)
}
