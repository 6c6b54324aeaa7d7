//! Limits on an atespace. A suspend or a delete is never refused, so what is stored may pass its limit;
//! nothing more starts then.

use hibernal_api::ate::{Atespace, ObjectRef, Quota};
use hibernal_api::cached::{BRIEFLY, Cached};
use hibernal_api::hibernal::QuotaStatus;
use hibernal_api::node::NeverFits;
use hibernal_store::Record;
use tonic::Status;

use crate::Control;
use crate::errors::{OnRecord, Result};
use crate::locks::Turn;

const MOST_REMEMBERED: usize = 4096;
/// For an atespace that was made at sign-in, wherever the server's default sets no limit.
const FOR_A_USER: Quota = Quota { actors: 100, memory_bytes: 8 << 30, stored_bytes: 20 << 30 };

/// Each also needs room in storage.
#[derive(Clone, Copy)]
pub enum Demand {
    Actors(i64),
    Memory(i64),
    Storage,
}

pub struct Quotas {
    limits: Cached<String, Quota>,
}

impl Quotas {
    pub fn new() -> Self {
        Self { limits: Cached::new(MOST_REMEMBERED) }
    }
}

impl Control {
    /// Hold the result until what it allows is on record.
    pub(crate) async fn reserve(&self, atespace: &str, demand: Demand) -> Result<Option<Turn>> {
        let fetch = async || {
            let validity = self.access.epoch.validity(BRIEFLY);
            let found =
                self.find::<Atespace>(&ObjectRef { atespace: String::new(), name: atespace.into() }).await?;
            Result::Ok((self.limit(&found.unwrap_or_default()), validity))
        };
        let (limit, _) = self.quotas.limits.get_or(atespace, fetch).await?;
        if limit == Quota::default() {
            return Ok(None);
        }
        let turn = self.locks.turn(format!("quota/{atespace}")).await?;
        let check = |what: &str, used: i64, more: i64, limit: i64, fix: &str| match used.saturating_add(more)
            > limit
        {
            true => Err(NeverFits::mark(
                Status::resource_exhausted(format!(
                    "atespace {atespace} uses {used} of its quota of {limit} {what}; {fix}, or have the quota raised"
                )),
                more > limit,
            )),
            false => Ok(()),
        };
        match demand {
            Demand::Actors(more) if limit.actors > 0 => {
                let used = self.store.count_actors(atespace).await.or_internal()?;
                check("actors", used, more, limit.actors, "delete some")?;
            }
            Demand::Memory(more) if limit.memory_bytes > 0 => {
                let fix = format!("{more} more are needed, so suspend an actor");
                check("bytes of memory", self.memory_used(atespace).await?, more, limit.memory_bytes, &fix)?;
            }
            _ => {}
        }
        if limit.stored_bytes > 0 {
            let used = self.store.stored_bytes(atespace).await.or_internal()?;
            check("stored bytes", used, 0, limit.stored_bytes, "delete actors, tags or templates")?;
        }
        Ok(Some(turn))
    }

    pub(crate) async fn show_quota(&self, atespace: &Atespace) -> Result<QuotaStatus> {
        let name = &atespace.metadata().name;
        let used = Quota {
            actors: self.store.count_actors(name).await.or_internal()?,
            memory_bytes: self.memory_used(name).await?,
            stored_bytes: self.store.stored_bytes(name).await.or_internal()?,
        };
        Ok(QuotaStatus { limit: Some(self.limit(atespace)), used: Some(used) })
    }

    pub(crate) async fn set_quota(&self, name: &ObjectRef, quota: Option<Quota>) -> Result<QuotaStatus> {
        let atespace =
            self.update(&self.addressed(name).await?, |it: &mut Atespace| it.quota = quota).await?;
        self.access.epoch.end();
        self.show_quota(&atespace).await
    }

    fn limit(&self, atespace: &Atespace) -> Quota {
        let default = self.config.default_quota;
        let or = |limit: i64, otherwise| if limit > 0 { limit } else { otherwise };
        match atespace.quota {
            Some(own) => own,
            None if atespace.made_for.is_empty() => default,
            None => Quota {
                actors: or(default.actors, FOR_A_USER.actors),
                memory_bytes: or(default.memory_bytes, FOR_A_USER.memory_bytes),
                stored_bytes: or(default.stored_bytes, FOR_A_USER.stored_bytes),
            },
        }
    }

    async fn memory_used(&self, atespace: &str) -> Result<i64> {
        let awake = self.store.actors_awake_in(atespace).await.or_internal()?;
        Ok(awake.iter().fold(0, |sum, actor| sum.saturating_add(actor.memory_limit)))
    }
}
