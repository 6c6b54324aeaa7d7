//! Moving everything to another database.

use hibernal_api::ate;

use crate::journal::KEPT_REVISIONS;
use crate::sql::{ROWS_AT_ONCE, Row, Statement, Value, inserts, places, seal, sql};
use crate::{ActorRecord, Error, Store, TemplateRecord};

/// Each table, after those that it refers to, with its key, which is its first columns.
pub const TABLES: [(&str, &[&str]); 18] = [
    ("atespaces", &["uid"]),
    ("templates", &["uid"]),
    ("actors", &["uid"]),
    ("workers", &["uid"]),
    ("tags", &["uid"]),
    ("snapshots", &["uid"]),
    ("holds", &["snapshot_uid", "holder_uid"]),
    ("objects", &["snapshot_uid", "uri"]),
    ("object_sizes", &["uri"]),
    ("garbage", &["uri"]),
    ("egress_policies", &["uid"]),
    ("access_policies", &["uid"]),
    ("secrets", &["uid"]),
    ("key_pools", &["uid"]),
    ("tokens", &["uid"]),
    ("events", &["actor_uid", "id"]),
    ("members", &["uid"]),
    ("leases", &["worker"]),
];
/// Its place in every table of records.
const BODY: usize = 4;

type Rewrite<'a> = &'a (dyn Fn(&str) -> String + Sync);

impl Store {
    pub async fn is_empty(&self) -> Result<bool, Error> {
        for (table, _) in TABLES {
            if !self.rows(sql!(format!("SELECT * FROM {table} LIMIT 1"))).await?.is_empty() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Copies everything, with uids and versions, in one transaction. Nothing may write here meanwhile.
    /// `rewrite` is given the URI of each snapshot and object, and each template's own storage location.
    ///
    /// [`Error::Exists`] if the target is not empty. Watchers must begin again there.
    pub async fn copy_to(&self, target: &Store, rewrite: Rewrite<'_>) -> Result<(), Error> {
        if !target.is_empty().await? {
            return Err(Error::Exists);
        }
        // So far ahead that the target takes none of this store's revisions for its own.
        let revision = self.revision().await?.max(target.revision().await?) + KEPT_REVISIONS + 1;
        let mut transaction = target.begin().await?;
        transaction.write(&sql!("DELETE FROM changes")).await?;
        transaction
            .write(&sql!("INSERT INTO changes VALUES ($1, 0, '', '', $2)", revision, seal(&())))
            .await?;
        for (table, key) in TABLES {
            let mut rows = self.rows(page(table, key, None)).await?;
            while let Some(last) = rows.last() {
                let next = page(table, key, Some(last));
                rows.iter_mut().try_for_each(|row| rewrite_row(table, row, rewrite))?;
                for statement in inserts(table, Vec::from_iter(rows.into_iter().map(|row| row.0))) {
                    transaction.write(&statement).await?;
                }
                rows = self.rows(next).await?;
            }
        }
        transaction.commit().await?;
        target.note_write();
        Ok(())
    }
}

fn page(table: &str, key: &[&str], after: Option<&Row>) -> Statement {
    let (names, values) = (key.join(", "), after.map_or(Vec::new(), |row| row.0[..key.len()].to_vec()));
    let filter = after.map_or("TRUE".into(), |_| format!("({names}) > ({})", places(0, key.len())));
    let text = format!("SELECT * FROM {table} WHERE {filter} ORDER BY {names} LIMIT {ROWS_AT_ONCE}");
    Statement { text: text.into(), values }
}

fn rewrite_row(table: &str, row: &mut Row, rewrite: Rewrite<'_>) -> Result<(), Error> {
    let move_snapshot = |snapshot: &mut ate::Snapshot| {
        if let Some(object) = snapshot.durable_snapshot.as_mut().and_then(|it| it.object.as_mut()) {
            object.snapshot_uri = rewrite(&object.snapshot_uri);
        }
    };
    match table {
        "objects" => row.0[1] = Value::Text(Some(rewrite(&row.text(1)?))),
        "object_sizes" | "garbage" => row.0[0] = Value::Text(Some(rewrite(&row.text(0)?))),
        "actors" => {
            let mut record: ActorRecord = row.record(BODY)?;
            record.actor.status.iter_mut().flat_map(|it| &mut it.snapshots).for_each(move_snapshot);
            row.0[BODY] = seal(&record);
        }
        "tags" => {
            let mut tag: ate::Tag = row.record(BODY)?;
            tag.status.iter_mut().flat_map(|it| &mut it.snapshot).for_each(move_snapshot);
            row.0[BODY] = seal(&tag);
        }
        "templates" => {
            let mut record: TemplateRecord = row.record(BODY)?;
            record.golden.iter_mut().chain(&mut record.candidate).for_each(move_snapshot);
            let config = record.template.snapshot_config.as_mut();
            if let Some(config) = config.filter(|config| !config.storage_location.is_empty()) {
                config.storage_location = rewrite(&config.storage_location);
            }
            row.0[BODY] = seal(&record);
        }
        _ => {}
    }
    Ok(())
}
