//! The actor's side of a copy.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use hibernal_api::hibernal::{FileInfo, FileKind, StatFileRequest};
use tonic::{Code, Status};

use super::path_of;
use super::place::{Kind, trimmed};
use crate::client::Connection;
use crate::client::container::Container;

/// As in Linux.
const MAX_LINKS: usize = 40;

pub struct Remote {
    pub api: Connection,
    pub container: Container,
    /// Empty for the image's.
    pub user: String,
}

impl Remote {
    pub(super) async fn stat(&self, path: &Path) -> Result<FileInfo, Status> {
        let (actor, container) = self.container.fields();
        let request =
            StatFileRequest { actor, container, path: bytes(&trimmed(path)), user: self.user.clone() };
        Ok(self.api.workspace().stat_file(request).await?.into_inner())
    }

    pub(super) async fn find(&self, path: &Path) -> Result<Option<FileInfo>> {
        match self.stat(path).await {
            Err(status) if status.code() == Code::NotFound && !status.message().starts_with("actor ") => {
                Ok(None)
            }
            other => Ok(Some(other?)),
        }
    }

    /// Where the links that start at `path` end. `info` is that of `path`.
    pub(super) async fn resolve(&self, path: &Path, mut info: FileInfo) -> Result<PathBuf> {
        let mut path = trimmed(path);
        for _ in 0..=MAX_LINKS {
            if info.link_target.is_empty() {
                return Ok(path);
            }
            path = trimmed(&path_of(&info.path).with_file_name(path_of(&info.link_target)));
            info = self.stat(&path).await?;
        }
        bail!("there are too many levels of links")
    }
}

pub fn kind(info: &FileInfo) -> Kind {
    Kind::of(info.kind() == FileKind::Directory)
}

pub fn bytes(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().into()
}
