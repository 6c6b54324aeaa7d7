//! What outlives a node: `objects` in a directory, S3 or GCS, and the `depot` that a cluster keeps there.

mod aws_profile;
mod depot;
mod objects;

use std::io;

pub use depot::{Bundle, Depot};
pub use objects::Storage;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{uri} is missing")]
    Missing { uri: String },
    #[error("{uri} is damaged: {how}")]
    Damaged { uri: String, how: &'static str },
    #[error("{uri} has format version {version}, which is newer than this Hibernal; upgrade it")]
    TooNew { uri: String, version: u32 },
    /// A later try may work.
    #[error("cannot reach {uri}: {cause}")]
    Unreachable { uri: String, cause: String },
    #[error("storage refused {uri}: {cause}")]
    Refused { uri: String, cause: String },
    #[error("{0} is not in storage yet")]
    Unsent(String),
    /// This machine's disk, or the files on it.
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}

/// `None` for what is missing.
pub fn if_present<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(Error::Missing { .. }) => Ok(None),
        other => other.map(Some),
    }
}
