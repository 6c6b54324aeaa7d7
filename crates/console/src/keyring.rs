//! Things that are found by a random key, for a while, with only so many for each user.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

pub struct Keyring<T> {
    lifetime: Duration,
    most_per_user: usize,
    entries: Mutex<HashMap<String, Entry<T>>>,
}

struct Entry<T> {
    user: String,
    expiry: Instant,
    value: T,
}

pub fn new_key() -> String {
    let mut key = [0; 24];
    getrandom::fill(&mut key).expect("the system has randomness");
    hex::encode(key)
}

impl<T: Clone> Keyring<T> {
    pub fn new(lifetime: Duration, most_per_user: usize) -> Self {
        Self { lifetime, most_per_user, entries: Mutex::default() }
    }

    /// A user who has too many loses the one that would expire first.
    pub fn add(&self, user: &str, value: T) -> String {
        let mut entries = self.entries.lock();
        let theirs = || entries.iter().filter(|(_, entry)| entry.user == user);
        if theirs().count() >= self.most_per_user
            && let Some(oldest) = theirs().min_by_key(|(_, entry)| entry.expiry).map(|(key, _)| key.clone())
        {
            entries.remove(&oldest);
        }
        let key = new_key();
        entries
            .insert(key.clone(), Entry { user: user.into(), expiry: Instant::now() + self.lifetime, value });
        key
    }

    pub fn get(&self, key: &str) -> Option<T> {
        self.entries.lock().get(key).filter(|entry| entry.is_live()).map(|entry| entry.value.clone())
    }

    /// Its lifetime begins again.
    pub fn renew(&self, key: &str, user: &str) -> Option<T> {
        let mut entries = self.entries.lock();
        let entry = entries.get_mut(key).filter(|entry| entry.is_live() && entry.user == user)?;
        entry.expiry = Instant::now() + self.lifetime;
        Some(entry.value.clone())
    }

    pub fn take(&self, key: &str) -> Option<T> {
        self.entries.lock().remove(key).filter(Entry::is_live).map(|entry| entry.value)
    }

    pub fn drop_expired(&self) {
        self.entries.lock().retain(|_, entry| entry.is_live());
    }
}

impl<T> Entry<T> {
    fn is_live(&self) -> bool {
        Instant::now() < self.expiry
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn a_key_expires_unless_its_user_renews_it() {
        let ring = Keyring::new(3 * SECOND, 2);
        let (renewed, left) = (ring.add("ann", 1), ring.add("ann", 2));
        advance(2 * SECOND).await;
        assert_eq!((ring.renew(&renewed, "ann"), ring.renew(&left, "bob")), (Some(1), None));
        advance(2 * SECOND).await;
        assert_eq!((ring.get(&left), ring.take(&left)), (None, None));
        assert_eq!((ring.take(&renewed), ring.take(&renewed)), (Some(1), None));
    }

    #[tokio::test(start_paused = true)]
    async fn a_user_pushes_out_only_their_own() {
        let ring = Keyring::new(60 * SECOND, 2);
        let mut keys = Vec::new();
        for (value, user) in ["bob", "ann", "ann", "ann"].into_iter().enumerate() {
            keys.push(ring.add(user, value));
            advance(SECOND).await;
        }
        assert_eq!(Vec::from_iter(keys.iter().map(|key| ring.get(key))), [Some(0), None, Some(2), Some(3)]);
    }
}
