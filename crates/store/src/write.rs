//! Creating, replacing and deleting records.

use std::time::SystemTime;

use sqlx::query::Query;
use sqlx::sqlite::SqliteArguments;
use sqlx::{AssertSqlSafe, Sqlite, SqliteConnection};

use crate::database::seal;
use crate::snapshots::move_holds;
use crate::{Error, NewSnapshot, Record, Store};

type Statement = Query<'static, Sqlite, SqliteArguments>;

const COMMON_COLUMNS: [&str; 5] = ["uid", "version", "atespace", "name", "body"];

impl Store {
    /// Gives each record its uid, version and times. All are created, or none.
    pub async fn create<R: Record>(&self, records: &mut [R]) -> Result<(), Error> {
        self.create_together::<R, R>(records, &mut []).await
    }

    /// The second may refer to the first.
    pub async fn create_together<A: Record, B: Record>(
        &self,
        first: &mut [A],
        second: &mut [B],
    ) -> Result<(), Error> {
        let mut transaction = self.writer.begin().await?;
        insert(&mut transaction, first).await?;
        insert(&mut transaction, second).await?;
        transaction.commit().await?;
        self.written.send_replace(());
        Ok(())
    }

    /// `added` is a snapshot that the changed record is the first to hold.
    pub async fn update<R: Record>(
        &self,
        old: &R,
        added: Option<&NewSnapshot>,
        change: impl FnOnce(&mut R),
    ) -> Result<R, Error> {
        let mut new = old.clone();
        change(&mut new);
        let metadata = new.metadata_mut();
        metadata.version += 1;
        metadata.update_time = Some(SystemTime::now().into());

        let changes: Vec<_> =
            columns::<R>().skip(1).map(|(name, place)| format!("{name} = {place}")).collect();
        let text =
            format!("UPDATE {} SET {} WHERE uid = $1 AND version = $2 - 1", R::TABLE, changes.join(", "));
        self.replace(with_columns(text, &new), old, added, held(&new)).await?;
        self.written.send_replace(());
        Ok(new)
    }

    pub async fn delete<R: Record>(&self, old: &R) -> Result<(), Error> {
        let text = format!("DELETE FROM {} WHERE uid = $1 AND version = $2", R::TABLE);
        let statement =
            sqlx::query(AssertSqlSafe(text)).bind(&old.metadata().uid).bind(old.metadata().version);
        self.replace(statement, old, None, Vec::new()).await?;
        self.written.send_replace(());
        Ok(())
    }

    async fn replace(
        &self,
        statement: Statement,
        old: &impl Record,
        added: Option<&NewSnapshot>,
        now_held: Vec<&str>,
    ) -> Result<(), Error> {
        let changed = |rows| if rows == 1 { Ok(()) } else { Err(Error::Stale) };
        // A wake moves no hold, and should not pay for two more round trips.
        if held(old) == now_held {
            return changed(statement.execute(&self.writer).await?.rows_affected());
        }
        let mut transaction = self.writer.begin().await?;
        changed(statement.execute(&mut *transaction).await?.rows_affected())?;
        if let Some(added) = added {
            added.insert(&mut transaction).await?;
        }
        move_holds(&mut transaction, &old.metadata().uid, &held(old), &now_held).await?;
        Ok(transaction.commit().await?)
    }
}

async fn insert<R: Record>(transaction: &mut SqliteConnection, records: &mut [R]) -> Result<(), Error> {
    let (names, places): (Vec<_>, Vec<_>) = columns::<R>().unzip();
    let text = format!("INSERT INTO {} ({}) VALUES ({})", R::TABLE, names.join(", "), places.join(", "));
    for record in records {
        let metadata = record.metadata_mut();
        metadata.uid = uuid::Uuid::new_v4().to_string();
        metadata.version = 1;
        metadata.create_time = Some(SystemTime::now().into());
        metadata.update_time = metadata.create_time;
        with_columns(text.clone(), record).execute(&mut *transaction).await?;
        move_holds(transaction, &record.metadata().uid, &[], &held(record)).await?;
    }
    Ok(())
}

fn held(record: &impl Record) -> Vec<&str> {
    record.held_snapshots().into_iter().map(|snapshot| snapshot.uuid.as_str()).collect()
}

/// Each column's name and placeholder.
fn columns<R: Record>() -> impl Iterator<Item = (&'static str, String)> {
    COMMON_COLUMNS.iter().chain(R::COLUMNS).zip(1..).map(|(name, place)| (*name, format!("${place}")))
}

fn with_columns(text: String, record: &impl Record) -> Statement {
    let metadata = record.metadata();
    let listed = Some(metadata).filter(|_| record.is_listed());
    let statement = sqlx::query(AssertSqlSafe(text))
        .bind(&metadata.uid)
        .bind(metadata.version)
        .bind(listed.map(|metadata| &metadata.atespace))
        .bind(listed.map(|metadata| &metadata.name))
        .bind(seal(record));
    record.columns().into_iter().fold(statement, Query::bind)
}
