//! The statuses that more than one operation gives.

use hibernal_api::ate::{ActorState, ObjectRef};
use hibernal_store::{ActorRecord, Error, Record};
use tonic::Status;

pub type Result<T> = std::result::Result<T, Status>;

pub trait OnRecord<T> {
    /// For a query about one record.
    fn on<R: Record>(self, name: &ObjectRef) -> Result<T>;

    fn or_internal(self) -> Result<T>;
}

impl<T> OnRecord<T> for std::result::Result<T, Error> {
    fn on<R: Record>(self, name: &ObjectRef) -> Result<T> {
        let it = || title::<R>(name);
        match self {
            Err(Error::Exists) => Err(Status::already_exists(format!("{} already exists", it()))),
            Err(Error::Stale) => Err(Status::aborted(format!("{} was changed meanwhile; try again", it()))),
            Err(Error::Dangling) => {
                Err(Status::failed_precondition(format!("something that {} needs was just deleted", it())))
            }
            other => other.or_internal(),
        }
    }

    fn or_internal(self) -> Result<T> {
        self.map_err(|error| {
            if let Error::Unavailable(..) = error {
                return Status::unavailable(format!("the database is out of reach: {error}"));
            }
            tracing::error!("the database failed: {error}");
            Status::internal(format!("the database failed: {error}"))
        })
    }
}

pub fn title<R: Record>(name: &ObjectRef) -> String {
    let slash = if name.atespace.is_empty() { "" } else { "/" };
    format!("{} {}{slash}{}", R::NOUN, name.atespace, name.name).trim_end().to_owned()
}

pub fn missing<R: Record>(name: &ObjectRef) -> String {
    format!("{} does not exist", title::<R>(name))
}

pub fn stopping() -> Status {
    Status::unavailable("the server is stopping")
}

pub fn panicked() -> Status {
    Status::internal("the operation failed; see the server's log")
}

/// An empty uid or a version of 0 matches any.
pub fn check_guards<R: Record>(record: &R, uid: &str, version: i64) -> Result<()> {
    let metadata = record.metadata();
    if (uid.is_empty() || uid == metadata.uid) && (version == 0 || record.has_version(version)) {
        return Ok(());
    }
    let (it, uid, version) = (title::<R>(&record.reference()), &metadata.uid, metadata.version);
    Err(Status::aborted(format!("{it} has changed: it now has uid {uid} and version {version}")))
}

pub fn immutable<T: PartialEq>(field: &str, stored: &T, given: &T) -> Result<()> {
    if stored == given {
        return Ok(());
    }
    Err(Status::invalid_argument(format!("{field}: cannot be changed; send back the stored value")))
}

/// The actor is in the wrong state for what was asked.
pub fn wrong_state(actor: &ActorRecord, fix: &str) -> Status {
    let it = title::<ActorRecord>(&actor.reference());
    let crash = actor.actor.status.as_ref().and_then(|status| status.crash.as_ref());
    Status::failed_precondition(match (actor.state(), crash) {
        (ActorState::Crashed, Some(crash)) => {
            format!("{it} has crashed ({}); revert or delete it", crash.message)
        }
        (state, _) => format!("{it} is {}; {fix}", format!("{state:?}").to_lowercase()),
    })
}
