//! Opening the database, and the form of a record in it.

use std::path::Path;

use prost::Message;
use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};

use crate::Error;

/// Each brings the database to the format version that is its position, counted from 1.
const MIGRATIONS: [&str; 3] =
    [include_str!("schema-1.sql"), include_str!("schema-2.sql"), include_str!("schema-3.sql")];
const READERS: u32 = 4;

#[derive(Clone)]
pub struct Store {
    /// One connection, so that writers queue here and never poll SQLite's lock.
    pub(crate) writer: SqlitePool,
    pub(crate) readers: SqlitePool,
    pub(crate) written: tokio::sync::watch::Sender<()>,
}

impl Store {
    pub async fn open(file: &Path) -> Result<Self, Error> {
        let options = SqliteConnectOptions::new()
            .filename(file)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full);
        let pool = |size| {
            let pool = SqlitePoolOptions::new().max_connections(size).min_connections(1);
            pool.test_before_acquire(false)
                .idle_timeout(None)
                .max_lifetime(None)
                .connect_with(options.clone())
        };
        let writer = pool(1).await?;
        migrate(&writer).await?;
        Ok(Self { writer, readers: pool(READERS).await?, written: Default::default() })
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}

async fn migrate(pool: &SqlitePool) -> Result<(), Error> {
    let mut transaction = pool.begin().await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS format (version BIGINT PRIMARY KEY)")
        .execute(&mut *transaction)
        .await?;
    let found: i64 = sqlx::query_scalar("SELECT COALESCE(MAX(version), 0) FROM format")
        .fetch_one(&mut *transaction)
        .await?;
    let pending = MIGRATIONS.get(found as usize..).ok_or(Error::TooNew(found))?;
    for (migration, version) in pending.iter().zip(found + 1..) {
        sqlx::raw_sql(*migration).execute(&mut *transaction).await?;
        sqlx::query("INSERT INTO format VALUES ($1)").bind(version).execute(&mut *transaction).await?;
    }
    Ok(transaction.commit().await?)
}

pub(crate) fn seal(record: &impl Message) -> Vec<u8> {
    let message = record.encode_to_vec();
    [&crc32fast::hash(&message).to_le_bytes()[..], &message].concat()
}

pub(crate) fn unseal<R: Message + Default>(body: &[u8]) -> Result<R, Error> {
    body.split_first_chunk()
        .filter(|(checksum, message)| crc32fast::hash(message).to_le_bytes() == **checksum)
        .and_then(|(_, message)| R::decode(message).ok())
        .ok_or(Error::Damaged(std::any::type_name::<R>()))
}
