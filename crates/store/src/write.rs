//! Creating, replacing and deleting records.

use std::time::SystemTime;

use crate::sql::{Statement, Value, inserts, seal, sql};
use crate::{Error, NewSnapshot, Record, Store};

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
        let mut statements = creations(first);
        statements.extend(creations(second));
        self.transact(None, &statements).await?;
        self.note_write();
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

        let changes = columns::<R>().zip(1..).skip(1).map(|(name, place)| format!("{name} = ${place}"));
        let changes = Vec::from_iter(changes).join(", ");
        let text = format!("UPDATE {} SET {changes} WHERE uid = $1 AND version = $2 - 1", R::TABLE);
        let statement = Statement { text: text.into(), values: values(&new) };
        self.replace(statement, &old.metadata().uid, added, &held(old), &held(&new)).await?;
        Ok(new)
    }

    pub async fn delete<R: Record>(&self, old: &R) -> Result<(), Error> {
        let (uid, version) = (&old.metadata().uid, old.metadata().version);
        let statement =
            sql!(format!("DELETE FROM {} WHERE uid = $1 AND version = $2", R::TABLE), uid, version);
        self.replace(statement, uid, None, &held(old), &[]).await
    }

    async fn replace(
        &self,
        mut statement: Statement,
        holder: &str,
        added: Option<&NewSnapshot>,
        once_held: &[&str],
        now_held: &[&str],
    ) -> Result<(), Error> {
        // A wake moves no hold, and should not pay for a longer transaction.
        if once_held == now_held {
            self.write(statement).await?.then_some(()).ok_or(Error::Stale)?;
        } else {
            let mut rest = added.map(NewSnapshot::inserts).unwrap_or_default();
            let gained = now_held.iter().filter(|uuid| !once_held.contains(uuid));
            rest.extend(inserts("holds", gained.map(|uuid| vec![(*uuid).into(), holder.into()])));
            // The trigger `hold_released` does the rest.
            let release = "DELETE FROM holds WHERE snapshot_uid = $1 AND holder_uid = $2";
            let mut lost = Vec::from_iter(once_held.iter().filter(|uuid| !now_held.contains(uuid)));
            // Writers that lock in one order do not deadlock.
            lost.sort();
            rest.extend(lost.into_iter().map(|uuid| sql!(release, *uuid, holder)));
            statement.text += " RETURNING version";
            self.transact(Some(statement), &rest).await?;
        }
        self.note_write();
        Ok(())
    }
}

fn creations<R: Record>(records: &mut [R]) -> Vec<Statement> {
    let mut holds = Vec::new();
    for record in &mut *records {
        let metadata = record.metadata_mut();
        metadata.uid = uuid::Uuid::new_v4().to_string();
        metadata.version = 1;
        metadata.create_time = Some(SystemTime::now().into());
        metadata.update_time = metadata.create_time;
        holds.extend(held(record).into_iter().map(|uuid| vec![uuid.into(), (&record.metadata().uid).into()]));
    }
    let target = format!("{} ({})", R::TABLE, Vec::from_iter(columns::<R>()).join(", "));
    let mut statements = inserts(&target, Vec::from_iter(records.iter().map(values)));
    statements.extend(inserts("holds", holds));
    statements
}

fn held(record: &impl Record) -> Vec<&str> {
    record.held_snapshots().into_iter().map(|snapshot| snapshot.uuid.as_str()).collect()
}

fn columns<R: Record>() -> impl Iterator<Item = &'static str> {
    COMMON_COLUMNS.iter().chain(R::COLUMNS).copied()
}

/// In the order of [`columns`].
fn values(record: &impl Record) -> Vec<Value> {
    let metadata = record.metadata();
    let listed = |text: &String| record.is_listed().then(|| text.clone()).into();
    let (atespace, name) = (listed(&metadata.atespace), listed(&metadata.name));
    let common = [(&metadata.uid).into(), metadata.version.into(), atespace, name, seal(record)];
    common.into_iter().chain(record.columns().into_iter().map(Value::Text)).collect()
}
