//! Which object gets a pass next. Each has one pass at a time and its own back-off, so none holds up another.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::cache::{Cache, Key, Object, Overtaken};

const PASSES_AT_ONCE: usize = 32;
/// Changes hurry a pass, and this guarantees one.
const PERIOD: Duration = Duration::from_mins(10);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const FIRST_RETRY_IF_OVERTAKEN: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

pub type Pass<'a> = &'a dyn Fn(Object) -> LocalBoxFuture<'a, Result<()>>;

#[derive(Default)]
pub struct Queue {
    due: RefCell<HashMap<Key, Instant>>,
    in_order: RefCell<BTreeSet<(Instant, Key)>>,
    added: Notify,
}

impl Queue {
    pub fn add(&self, key: Key) {
        self.add_after(key, Duration::ZERO);
    }

    /// Only the earliest time is kept, so each pass asks again for those that it needs.
    pub fn add_after(&self, key: Key, wait: Duration) {
        let when = Instant::now() + wait.min(PERIOD);
        if self.due.borrow().get(&key).is_none_or(|due| when < *due) {
            self.remove(&key);
            self.due.borrow_mut().insert(key.clone(), when);
            self.in_order.borrow_mut().insert((when, key));
            self.added.notify_one();
        }
    }

    pub async fn serve<'a>(&self, cache: &Cache, pass: Pass<'a>) -> Infallible {
        let (mut passes, mut busy, mut failures) = (FuturesUnordered::new(), HashSet::new(), HashMap::new());
        loop {
            let next = self.in_order.borrow().iter().find(|(_, key)| !busy.contains(key)).cloned();
            let next = match next.filter(|_| busy.len() < PASSES_AT_ONCE) {
                Some((when, key)) if when <= Instant::now() => {
                    self.remove(&key);
                    if let Some(object) = cache.get(&key) {
                        self.add_after(key.clone(), PERIOD);
                        busy.insert(key.clone());
                        passes.push(async move { (key, pass(object).await) });
                    } else {
                        failures.remove(&key);
                    }
                    continue;
                }
                later => later.map(|(when, _)| when),
            };
            let (key, outcome) = tokio::select! {
                Some(ended) = passes.next() => ended,
                () = self.added.notified() => continue,
                () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => continue,
            };
            busy.remove(&key);
            let (earlier, reported): (u32, String) = failures.remove(&key).unwrap_or_default();
            let Err(error) = outcome else { continue };
            let (fault, is_overtaken) = (format!("{error:#}"), error.is::<Overtaken>());
            if !is_overtaken && fault != reported {
                tracing::warn!("{} {}/{}: {fault}", cache.kind.name, key.namespace, key.name);
            }
            let first = if is_overtaken { FIRST_RETRY_IF_OVERTAKEN } else { FIRST_RETRY };
            self.add_after(key.clone(), LONGEST_RETRY.min(first * (1 << earlier.min(12))));
            failures.insert(key, (earlier + 1, fault));
        }
    }

    fn remove(&self, key: &Key) {
        if let Some(when) = self.due.borrow_mut().remove(key) {
            self.in_order.borrow_mut().remove(&(when, key.clone()));
        }
    }
}
