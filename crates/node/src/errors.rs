//! The node's failures as statuses.

use hibernal_snapshot::{Error, tree};
use tonic::{Code, Status};

pub fn cancelled() -> Status {
    Status::unavailable("the wake was called off")
}

pub fn not_running() -> Status {
    Status::failed_precondition("it has no sandbox on its worker")
}

/// It is the node's fault, unless an image, a snapshot or an actor's files are to blame.
pub fn failed(error: impl Into<anyhow::Error>) -> Status {
    let error = match error.into().downcast::<Status>() {
        Ok(status) => return status,
        Err(error) => error,
    };
    let code = match error.downcast_ref() {
        Some(Error::Unreachable { .. }) => Code::Unavailable,
        Some(Error::Io(cause)) if !tree::is_past_limit(cause) => Code::Internal,
        Some(_) => Code::FailedPrecondition,
        None => match error.downcast_ref() {
            Some(hibernal_image::Error::Storage(_)) => Code::Unavailable,
            Some(_) => Code::FailedPrecondition,
            None => Code::Internal,
        },
    };
    Status::new(code, format!("{error:#}"))
}
