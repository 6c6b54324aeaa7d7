//! Pulls, imports, verifies and unpacks OCI images.
#![allow(dead_code)]

mod error;

use std::{
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use error::Error;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The directory that holds Docker's `config.json`.
    pub docker_config: Option<PathBuf>,
    pub insecure_registries: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub done_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    /// `name@sha256:...`
    pub reference: String,
    /// Overlayfs lower directories: top first, distinct, never empty.
    pub layers: Vec<PathBuf>,
    pub config: RunConfig,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RunConfig {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub env: Vec<String>,
    pub user: String,
    pub working_dir: String,
    pub exposed_ports: Vec<u16>,
}

#[derive(Clone)]
pub struct ImageStore;

fn unwritten() -> Error {
    Error::Unavailable("the image store is not implemented yet".into())
}

impl ImageStore {
    pub fn open(_dir: &Path, _options: Options) -> Result<Self, Error> {
        Ok(Self)
    }

    pub async fn pull(
        &self,
        _reference: &str,
        _progress: impl Fn(Progress) + Send + Sync,
    ) -> Result<Arc<Image>, Error> {
        Err(unwritten())
    }

    pub fn import(&self, _archive: impl Read, _name: Option<&str>) -> Result<Vec<Arc<Image>>, Error> {
        Err(unwritten())
    }
}

pub async fn download(_url: &str, _sha256_hex: &str, _to: &Path) -> Result<(), Error> {
    Err(unwritten())
}
