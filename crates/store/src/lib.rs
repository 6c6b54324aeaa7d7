//! Records and transactions, on SQLite or PostgreSQL.
//!
//! Every write is one synced transaction that names the version it replaces, so a stale writer loses.
//! The same transaction drops each snapshot that loses its last holder, and lists as garbage the objects
//! that only it needed: nothing is collected before its successor is on record, and nothing is forgotten.

mod actor;
mod copy;
mod database;
mod journal;
mod leases;
mod postgres;
mod read;
mod records;
mod schema;
mod security;
mod snapshots;
mod sql;
mod sqlite;
#[cfg(test)]
mod tests;
mod write;

pub use actor::ActorRecord;
pub use database::Store;
pub use journal::Changes;
pub use leases::Lease;
pub use postgres::{Claim, Notice};
pub use read::{Page, Scope};
pub use records::{Record, TemplateRecord, TemplateState};
pub use security::{KeyPoolRecord, MemberRecord, Sealed, Sealing, SecretRecord, TokenRecord};
pub use snapshots::{GARBAGE_BATCH, NewSnapshot, SnapshotRecord};
use sqlx::postgres::PgDatabaseError;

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
    /// If it was a write, it may or may not have been made.
    #[error("the database is unavailable: {0}")]
    Unavailable(String),
    #[error(
        "the database's URL must be like postgres://USER:PASSWORD@HOST/NAME, with any / ? # in the password percent-encoded: {0}"
    )]
    BadUrl(String),
    #[error(
        "TLS to the database failed: {0}; in its URL, use a host that its certificate names and give a private CA with sslrootcert=FILE, or do without TLS with sslmode=disable"
    )]
    Tls(String),
    #[error("{}", describe(.0))]
    Database(sqlx::Error),
}

/// Without the line of PostgreSQL's source, which sqlx adds.
fn describe(error: &sqlx::Error) -> String {
    let cause = error.as_database_error().and_then(|cause| cause.try_downcast_ref::<PgDatabaseError>());
    cause.map_or_else(|| error.to_string(), |cause| cause.message().into())
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let Some(cause) = error.as_database_error() else {
            return match error {
                sqlx::Error::Io(cause) => Self::Unavailable(cause.to_string()),
                sqlx::Error::Protocol(cause) => Self::Unavailable(cause),
                other => Self::Database(other),
            };
        };
        match cause.try_downcast_ref().map_or("", PgDatabaseError::code) {
            _ if cause.is_unique_violation() => Self::Exists,
            _ if cause.is_foreign_key_violation() => Self::Dangling,
            // From the function `or_stale`.
            "HB001" => Self::Stale,
            // It is full, has become a standby, or has ended an idle transaction.
            "53300" | "25006" | "25P03" => Self::Unavailable(cause.message().into()),
            // The connection failed, or the server is starting, stopping or out of time.
            code if code.starts_with("08") || code.starts_with("57") => {
                Self::Unavailable(cause.message().into())
            }
            _ => Self::Database(error),
        }
    }
}
