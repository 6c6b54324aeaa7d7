//! Records and transactions.
//!
//! Every write is one synced transaction that names the version it replaces, so a stale writer loses.
//! The same transaction drops each snapshot that loses its last holder, and lists as garbage the objects
//! that only it needed: nothing is collected before its successor is on record, and nothing is forgotten.

mod actor;
mod database;
mod journal;
mod read;
mod records;
mod security;
mod snapshots;
#[cfg(test)]
mod tests;
mod write;

pub use actor::ActorRecord;
pub use database::Store;
pub use journal::Changes;
pub use read::{Page, Scope};
pub use records::{Record, TemplateRecord, TemplateState};
pub use security::{KeyPoolRecord, Sealed, Sealing, SecretRecord, TokenRecord};
pub use snapshots::{NewSnapshot, SnapshotRecord};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it already exists")]
    Exists,
    #[error("it was changed meanwhile")]
    Stale,
    /// A write refers to a record that is gone, or a delete would leave such a reference.
    #[error("it would leave a record that refers to a missing one")]
    Dangling,
    #[error("a record of the type {0} is damaged")]
    Damaged(&'static str),
    #[error("the database has format version {0}, which is newer than this Hibernal; upgrade it")]
    TooNew(i64),
    #[error("{0}")]
    Database(sqlx::Error),
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        match error.as_database_error() {
            Some(cause) if cause.is_unique_violation() => Self::Exists,
            Some(cause) if cause.is_foreign_key_violation() => Self::Dangling,
            _ => Self::Database(error),
        }
    }
}
