//! What callers follow: the changes to actors, and the events that actors post.

use hibernal_api::hibernal::{ActorChange, Event};
use tokio::sync::watch;

use crate::sql::{Row, seal, sql};
use crate::{ActorRecord, Error, Store};

/// As in the trigger `change_added` and the function `stamp_changes`.
pub(crate) const KEPT_REVISIONS: i64 = 64 << 20;
/// Revisions count bytes, so this bounds a page.
const PAGE_REVISIONS: i64 = 1 << 20;
const PAGE_EVENTS: i64 = 32;

pub struct Changes {
    pub changes: Vec<ActorChange>,
    /// Where to go on from.
    pub revision: i64,
    pub has_more: bool,
}

impl Store {
    /// Changes after each write of a record by any replica, once [`Store::changes`] has it.
    pub fn writes(&self) -> watch::Receiver<()> {
        self.written.subscribe()
    }

    pub(crate) fn note_write(&self) {
        match self.postgres() {
            Some(postgres) => postgres.stamper.written.notify_one(),
            None => self.written.send_replace(()),
        }
    }

    /// No write that has returned comes after it.
    pub async fn revision(&self) -> Result<i64, Error> {
        if let Some(postgres) = self.postgres() {
            postgres.stamper.stamp(false).await?;
        }
        self.last_revision().await
    }

    async fn last_revision(&self) -> Result<i64, Error> {
        self.integer(sql!("SELECT revision FROM last_change")).await
    }

    /// An empty atespace or name stands for any. `None` if what followed `after` is not kept.
    pub async fn changes(&self, after: i64, atespace: &str, name: &str) -> Result<Option<Changes>, Error> {
        let newest = self.last_revision().await?;
        let revision = newest.min(after.saturating_add(PAGE_REVISIONS));
        let text = "SELECT revision, kind, body FROM changes WHERE revision > $1 AND revision <= $2 \
            AND kind > 0 AND $3 IN ('', atespace) AND $4 IN ('', name) ORDER BY revision";
        let rows = self.rows(sql!(text, after, revision, atespace, name)).await?;
        // Asked again, since the oldest may have gone meanwhile.
        if after > newest || after < self.last_revision().await? - KEPT_REVISIONS {
            return Ok(None);
        }
        let change = |row: Row| {
            let actor = Some(row.record::<ActorRecord>(2)?.actor);
            Ok(ActorChange { revision: row.integer(0)?, kind: row.integer(1)? as i32, actor })
        };
        let changes = rows.into_iter().map(change).collect::<Result<_, Error>>()?;
        Ok(Some(Changes { changes, revision, has_more: revision < newest }))
    }

    /// Returns its id.
    pub async fn add_event(&self, actor_uid: &str, event: &Event) -> Result<i64, Error> {
        let add = "INSERT INTO events SELECT $1, COALESCE(MAX(id), 0) + 1, $2 FROM events WHERE actor_uid = $1 RETURNING id";
        loop {
            match self.transact(Some(sql!(add, actor_uid, seal(event))), &[]).await {
                // Another has just committed with that id. So ids come in order, with no gap.
                Err(Error::Exists) => {}
                added => return added,
            }
        }
    }

    /// The first few after an id.
    pub async fn events(&self, actor_uid: &str, after: i64) -> Result<Vec<Event>, Error> {
        let text = "SELECT id, body FROM events WHERE actor_uid = $1 AND id > $2 ORDER BY id LIMIT $3";
        let rows = self.rows(sql!(text, actor_uid, after, PAGE_EVENTS)).await?;
        rows.into_iter().map(|row| Ok(Event { id: row.integer(0)?, ..row.record(1)? })).collect()
    }
}
