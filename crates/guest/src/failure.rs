//! How a call fails.

use std::fmt::Debug;
use std::io::{self, ErrorKind};

use rustix::io::Errno;

/// gRPC's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Cancelled = 1,
    InvalidArgument = 3,
    NotFound = 5,
    AlreadyExists = 6,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Unimplemented = 12,
    Unavailable = 14,
}

#[derive(Debug)]
pub struct Failure {
    pub code: Code,
    pub message: String,
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

impl Code {
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { code: self, message: message.into() }
    }

    fn of(error: &io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionAborted => Self::Cancelled,
            ErrorKind::NotFound => Self::NotFound,
            ErrorKind::AlreadyExists => Self::AlreadyExists,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Self::PermissionDenied,
            ErrorKind::StorageFull | ErrorKind::OutOfMemory | ErrorKind::WouldBlock => {
                Self::ResourceExhausted
            }
            ErrorKind::DirectoryNotEmpty | ErrorKind::BrokenPipe | ErrorKind::ResourceBusy => {
                Self::FailedPrecondition
            }
            ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => Self::Unavailable,
            _ if Errno::from_io_error(error) == Some(Errno::MFILE) => Self::ResourceExhausted,
            _ => Self::InvalidArgument,
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Code::of(&error).because(error.to_string())
    }
}

impl From<Errno> for Failure {
    fn from(error: Errno) -> Self {
        io::Error::from(error).into()
    }
}

pub trait About<T> {
    /// Names the file or program, escaped, since it may be any bytes.
    fn about(self, subject: impl Debug) -> Result<T>;
}

impl<T, E: Into<io::Error>> About<T> for std::result::Result<T, E> {
    fn about(self, subject: impl Debug) -> Result<T> {
        self.map_err(Into::into).map_err(|error| Code::of(&error).because(format!("{subject:?}: {error}")))
    }
}

pub fn out_of_processes() -> Failure {
    Code::ResourceExhausted.because("the container is at its limit of processes; kill some")
}
