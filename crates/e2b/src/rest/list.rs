//! The list of sandboxes.
//!
//! E2B lists by time and Hibernal by name, so finding a page takes a scan of the whole atespace. A scan
//! therefore leaves the order of all that it found, and later pages read only their own sandboxes, afresh
//! and with the caller's key. An order serves only the lists that began no later than its scan, so it lacks
//! no sandbox that has matched throughout. Where it runs out, or is forgotten, there is another scan.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use futures::{StreamExt, stream};
use hibernal_api::cached::Recent;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use tonic::{Code, Status};

use super::Caller;
use super::info::{limits, state};
use super::page::{Page, place};
use super::snapshots::bare;
use crate::sandbox::{Id, Sandbox, time};
use crate::wire::{Query, Response};
use hibernal_api::client::Result;

const MOST_ORDERS: usize = 16;
/// Of 24 bytes each.
const MOST_IN_ORDER: usize = 200_000;
/// For one page. If so many are gone, a scan finds the rest sooner.
const MOST_READS: usize = 1000;
const READS_AT_ONCE: usize = 16;

pub struct Orders(Mutex<Recent<Asked, Arc<Order>>>);

impl Default for Orders {
    fn default() -> Self {
        Self(Mutex::new(Recent::new(MOST_ORDERS)))
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Asked {
    atespace: String,
    filter: Filter,
    is_ascending: bool,
}

/// What one scan found.
struct Order {
    began: SystemTime,
    /// It has only those beyond this place.
    after: String,
    ranked: Vec<(u64, Id)>,
}

impl Order {
    /// Those that may be on the page, and after it.
    fn candidates(&self, page: &Page<Sandbox>) -> &[(u64, Id)] {
        if page.list_began().is_none_or(|began| began > self.began) || page.after() < self.after.as_str() {
            return &[];
        }
        &self.ranked[self.ranked.partition_point(|(rank, id)| place(*rank, id).as_str() <= page.after())..]
    }
}

impl Caller {
    pub async fn list(&self, query: &Query) -> Result<Response> {
        let (filter, mut page) = (Filter::of(query)?, Page::new(query)?);
        let asked = Asked { atespace: self.atespace.clone(), filter, is_ascending: page.is_ascending() };
        let order = self.e2b.orders.0.lock().get(&asked).cloned();
        if let Some(order) = order {
            self.read_in_order(&order, &asked.filter, &mut page).await?;
        }
        if page.room() > 0 {
            let order = self.scan(&asked.filter, &mut page).await?;
            if page.room() == 0 {
                self.e2b.orders.0.lock().insert(asked, order.into());
            }
        }
        let (mut known, mut summaries) = (HashMap::new(), Vec::new());
        for sandbox in page.items() {
            let limits = match known.entry(&sandbox.actor.actor_template) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(entry) => *entry.insert(limits(&self.template_of(sandbox).await?)),
            };
            summaries.push(self.summary(sandbox, limits));
        }
        Ok(page.respond(&summaries))
    }

    async fn read_in_order(&self, order: &Order, filter: &Filter, page: &mut Page<Sandbox>) -> Result<()> {
        let mut ids = order.candidates(page).iter().take(MOST_READS).map(|(_, id)| *id);
        while page.room() > 0 && ids.len() > 0 {
            let reads = ids.by_ref().take(page.room()).map(|id| Sandbox::find(&self.api, &self.atespace, id));
            let mut found = stream::iter(reads).buffer_unordered(READS_AT_ONCE);
            while let Some(found) = found.next().await {
                match found {
                    Ok(it) if filter.passes(&it) => page.offer(it.started(), it.id, it),
                    Err(status) if status.code() != Code::NotFound => return Err(status),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    async fn scan(&self, filter: &Filter, page: &mut Page<Sandbox>) -> Result<Order> {
        let (began, mut ranked) = (SystemTime::now(), BTreeSet::new());
        let listed = Sandbox::for_each(&self.api, &self.atespace, |sandbox| {
            let rank = page.rank(sandbox.started());
            if filter.passes(&sandbox) && place(rank, sandbox.id).as_str() > page.after() {
                ranked.insert((rank, sandbox.id));
                if ranked.len() > MOST_IN_ORDER {
                    ranked.pop_last();
                }
                page.offer(sandbox.started(), sandbox.id, sandbox);
            }
        });
        listed.await?;
        Ok(Order { began, after: page.after().into(), ranked: ranked.into_iter().collect() })
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Filter {
    metadata: Vec<(String, String)>,
    states: Vec<String>,
    template: Option<String>,
    started_after: SystemTime,
}

impl Filter {
    fn of(query: &Query) -> Result<Self> {
        let states: Vec<_> = query.get("state").unwrap_or("running,paused").split(',').collect();
        if states.iter().any(|state| !["running", "paused"].contains(state)) {
            return Err(Status::invalid_argument("state must be running, paused or both"));
        }
        // The SDKs encode each key and value once more than a query within a query needs.
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let pairs = form_urlencoded::parse(query.get("metadata").unwrap_or_default().as_bytes());
        Ok(Self {
            metadata: pairs.map(|(key, value)| (decode(&key), decode(&value))).collect(),
            states: states.into_iter().map(String::from).collect(),
            template: query.get("template").map(|template| bare(template).into()),
            started_after: time(query.parse("startedAfter")?).unwrap_or(UNIX_EPOCH),
        })
    }

    fn passes(&self, sandbox: &Sandbox) -> bool {
        self.metadata.iter().all(|(key, value)| sandbox.options.metadata.get(key) == Some(value))
            && self.states.iter().any(|wanted| wanted == state(sandbox))
            && self.template.as_ref().is_none_or(|template| template == bare(&sandbox.options.template))
            && sandbox.started() >= self.started_after
    }
}
