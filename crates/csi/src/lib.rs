//! Calls to CSI drivers, and the [`Catalog`] that says where they are. Every call may be repeated.

mod catalog;
mod connect;
mod controller;
mod file;
mod node;
mod proto {
    tonic::include_proto!("csi.v1");
}

use std::time::Duration;

use hibernal_api::volumes::Volume;
use tonic::{Code, Response, Status};

pub use crate::catalog::{Catalog, DriverSpec, StorageClass};
pub use crate::connect::Trust;
pub use crate::controller::Controller;
pub use crate::file::CatalogFile;
pub use crate::node::NodePlugin;
use crate::proto::volume_capability::{AccessMode, MountVolume, access_mode};

/// A cloud's disk can take this long to attach.
const TIMEOUT: Duration = Duration::from_mins(2);
const LONGEST_MESSAGE: usize = 512;

#[derive(Debug, thiserror::Error)]
#[error("{step}: {code:?}: {message}")]
pub struct Error {
    step: &'static str,
    code: Code,
    message: String,
}

impl Error {
    fn new(step: &'static str, code: Code, message: &str) -> Self {
        Self { step, code, message: message[..message.floor_char_boundary(LONGEST_MESSAGE)].into() }
    }

    /// The driver turned the request down, so it has done nothing and will do nothing.
    pub fn is_refusal(&self) -> bool {
        matches!(
            self.code,
            Code::InvalidArgument | Code::OutOfRange | Code::ResourceExhausted | Code::Unimplemented
        )
    }

    /// The driver's own code would mislead: NOT_FOUND would be taken to be about the actor.
    pub fn about(self, volume: &str) -> Status {
        use Code::*;
        let is_lasting = matches!(
            self.code,
            InvalidArgument
                | OutOfRange
                | Unimplemented
                | NotFound
                | AlreadyExists
                | PermissionDenied
                | Unauthenticated
        );
        let code = if is_lasting { FailedPrecondition } else { Unavailable };
        Status::new(code, format!("volume {volume}: {self}"))
    }
}

async fn call<T>(
    step: &'static str,
    reply: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Error> {
    match tokio::time::timeout(TIMEOUT, reply).await {
        Ok(reply) => reply.map(Response::into_inner).map_err(|it| Error::new(step, it.code(), it.message())),
        Err(_) => Err(Error::new(step, Code::DeadlineExceeded, "the driver did not answer")),
    }
}

/// For a call that undoes something: a volume or a node that is gone has nothing left to undo.
fn or_gone<T>(undone: Result<T, Error>) -> Result<(), Error> {
    undone.map(drop).or_else(|error| if error.code == Code::NotFound { Ok(()) } else { Err(error) })
}

fn capability(volume: &Volume) -> proto::VolumeCapability {
    proto::VolumeCapability {
        mount: Some(MountVolume { fs_type: volume.fs_type.clone(), mount_flags: volume.mount_flags.clone() }),
        access_mode: Some(AccessMode { mode: access_mode::Mode::SingleNodeWriter.into() }),
    }
}
