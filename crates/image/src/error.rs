use std::{fmt::Display, io, sync::Arc};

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
    /// This machine's disk failed.
    #[error("{0}: {1}")]
    Io(String, Arc<io::Error>),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Puts the operation that failed in front of the message.
    pub(crate) fn during(mut self, operation: impl Display) -> Self {
        let (Self::NotFound(message)
        | Self::Denied(message)
        | Self::Invalid(message)
        | Self::Unavailable(message)
        | Self::Io(message, _)) = &mut self;
        *message = format!("{operation}: {message}");
        self
    }
}
