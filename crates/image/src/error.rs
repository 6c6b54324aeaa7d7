use std::{fmt::Display, io, path::Path, sync::Arc};

/// Why an image could not be had. `Display` gives the whole message.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// No such repository, tag, digest or platform.
    #[error("{0}")]
    NotFound(String),
    /// The registry wants other credentials.
    #[error("{0}")]
    Denied(String),
    /// The reference, archive or image is malformed, corrupt or over a limit.
    #[error("{0}")]
    Invalid(String),
    /// The server is out of reach or failing; a later try may work.
    #[error("{0}")]
    Unavailable(String),
    /// A cluster's storage is out of reach or failing; a later try may work.
    #[error("{0}")]
    Storage(String),
    /// This machine's disk failed.
    #[error("{0}: {1}")]
    Io(String, Arc<io::Error>),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn is_lack_of_room(&self) -> bool {
        matches!(self, Self::Io(_, cause) if cause.kind() == io::ErrorKind::StorageFull)
    }

    /// Puts the operation that failed in front of the message.
    pub(crate) fn during(mut self, operation: impl Display) -> Self {
        let (Self::NotFound(message)
        | Self::Denied(message)
        | Self::Invalid(message)
        | Self::Unavailable(message)
        | Self::Storage(message)
        | Self::Io(message, _)) = &mut self;
        *message = format!("{operation}: {message}");
        self
    }
}

impl From<hibernal_storage::Error> for Error {
    fn from(error: hibernal_storage::Error) -> Self {
        use hibernal_storage::Error::*;
        match error {
            Missing { .. } => Self::NotFound(format!("{error}; import the image again")),
            Damaged { .. } => Self::Invalid(format!("{error}; delete it, and import the image again")),
            TooNew { .. } => Self::Invalid(error.to_string()),
            Refused { .. } => Self::Denied(error.to_string()),
            Unreachable { .. } | Unsent(_) => Self::Storage(error.to_string()),
            Io(cause) => Self::Io("cannot copy a blob".into(), Arc::new(cause)),
        }
    }
}

/// For code that reads an archive, where [`Blame::on_content`] sorts the errors.
pub(crate) fn malformed(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

pub(crate) trait Blame<T> {
    /// The failure is this machine's.
    fn on_disk(self, verb: &str, path: &Path) -> Result<T>;

    /// The failure came while following what an archive says, so it may be the archive's.
    fn on_content(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Blame<T> for std::result::Result<T, E> {
    fn on_disk(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Io(format!("cannot {verb} {}", path.display()), Arc::new(error.into())))
    }

    fn on_content(self, what: impl Display) -> Result<T> {
        use io::ErrorKind::*;
        self.map_err(Into::into).map_err(|error| match error.kind() {
            InvalidData | InvalidInput | UnexpectedEof | Other | InvalidFilename | NotADirectory
            | IsADirectory | TooManyLinks | ArgumentListTooLong => Error::Invalid(format!("{what}: {error}")),
            _ => Error::Io(what.to_string(), Arc::new(error)),
        })
    }
}
