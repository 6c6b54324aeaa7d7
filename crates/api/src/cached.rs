//! Remembering what is slow to look up, without delaying a change.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::Notify;

/// Bounds how stale anything can be, even if no epoch ends.
pub const BRIEFLY: Duration = Duration::from_secs(5);

/// Ends whenever a policy, role, secret, token or key changes, and everything remembered ends with it.
#[derive(Clone, Debug, Default)]
pub struct Epoch(Arc<AtomicU64>, Arc<Notify>);

impl Epoch {
    /// Call it after the change is stored.
    pub fn end(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
        self.1.notify_waiters();
    }

    /// Waits until it has ended some other number of times than `seen`, and says how many.
    pub async fn ended(&self, seen: u64) -> u64 {
        loop {
            let ended = self.1.notified();
            match self.0.load(Ordering::SeqCst) {
                number if number == seen => ended.await,
                number => return number,
            }
        }
    }

    /// Call it before reading what the result will vouch for.
    pub fn validity(&self, longest: Duration) -> Validity {
        Validity {
            epoch: self.clone(),
            number: self.0.load(Ordering::SeqCst),
            until: Instant::now() + longest,
            expiry: None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Validity {
    epoch: Epoch,
    number: u64,
    until: Instant,
    expiry: Option<SystemTime>,
}

impl Validity {
    pub fn holds(&self) -> bool {
        self.epoch.0.load(Ordering::SeqCst) == self.number && Instant::now() < self.until
    }

    pub fn at_most(self, longest: Duration) -> Self {
        let until = Instant::now().checked_add(longest).map_or(self.until, |end| end.min(self.until));
        Self { until, ..self }
    }

    pub fn not_past(self, expiry: SystemTime) -> Self {
        let expiry = self.expiry.map_or(expiry, |other| other.min(expiry));
        Self { expiry: Some(expiry), ..self }
            .at_most(expiry.duration_since(SystemTime::now()).unwrap_or_default())
    }

    /// Until it must be looked up again.
    pub fn time_left(&self) -> Duration {
        if self.holds() { self.until.saturating_duration_since(Instant::now()) } else { Duration::ZERO }
    }

    /// When what it vouches for ends by itself, even if nobody can be asked.
    pub fn expiry(&self) -> Option<SystemTime> {
        self.expiry
    }
}

pub type Valid<V> = (V, Validity);

/// It is emptied when it is full, since its keys are often a stranger's choice.
pub struct Cached<K, V> {
    entries: Mutex<HashMap<K, Valid<V>>>,
    most: usize,
}

impl<K: Hash + Eq, V: Clone> Cached<K, V> {
    pub fn new(most: usize) -> Self {
        Self { entries: Mutex::default(), most }
    }

    /// A failure is not remembered.
    pub async fn get_or<Q, E, F>(&self, key: &Q, fetch: impl FnOnce() -> F) -> Result<Valid<V>, E>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
        F: Future<Output = Result<Valid<V>, E>>,
    {
        if let Some(entry) = self.entries().get(key).filter(|(_, validity)| validity.holds()) {
            return Ok(entry.clone());
        }
        // Boxed to keep small the future of a caller that rarely gets here.
        let entry = Box::pin(fetch()).await?;
        let mut entries = self.entries();
        if entries.len() == entries.capacity() {
            entries.retain(|_, (_, validity)| validity.holds());
        }
        if entries.len() >= self.most {
            entries.clear();
        }
        entries.insert(key.to_owned(), entry.clone());
        Ok(entry)
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<K, Valid<V>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A map of bounded size. When it is full, it drops the half that was used longest ago.
pub struct Recent<K, V> {
    newer: HashMap<K, V>,
    older: HashMap<K, V>,
    most: usize,
}

impl<K: Hash + Eq, V> Recent<K, V> {
    pub fn new(most: usize) -> Self {
        Self { newer: HashMap::new(), older: HashMap::new(), most }
    }

    /// It counts as a use.
    pub fn get(&mut self, key: &K) -> Option<&mut V> {
        if let Some((key, value)) = self.older.remove_entry(key) {
            self.insert(key, value);
        }
        self.newer.get_mut(key)
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.remove(&key);
        if self.newer.len() >= self.most / 2 {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(key, value);
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.newer.remove(key).or_else(|| self.older.remove(key))
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&K, &mut V) -> bool) {
        self.newer.retain(&mut keep);
        self.older.retain(keep);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_use_outlasts_any_number_of_newcomers() {
        let mut recent = Recent::new(8);
        recent.insert(0, ());
        for key in 1..100 {
            recent.insert(key, ());
            assert!(recent.get(&0).is_some() && recent.newer.len() + recent.older.len() <= 8);
        }
        assert!(recent.get(&1).is_none());
    }

    #[tokio::test]
    async fn a_value_lasts_until_its_epoch_ends_even_if_that_was_while_it_was_read() {
        let (epoch, cache) = (Epoch::default(), Cached::<String, u8>::new(2));
        let get = async |value, is_overtaken: bool| {
            let fetch = async || {
                let validity = epoch.validity(BRIEFLY);
                is_overtaken.then(|| epoch.end());
                Ok::<_, ()>((value, validity))
            };
            cache.get_or("key", fetch).await.unwrap().0
        };
        assert_eq!([get(1, true).await, get(2, false).await, get(3, false).await], [1, 2, 2]);
        epoch.end();
        assert_eq!(get(4, false).await, 4);
        assert!(!epoch.validity(BRIEFLY).not_past(SystemTime::now()).holds());
    }
}
