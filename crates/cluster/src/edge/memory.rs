//! Rulings that a member remembers, so that requests need no control plane. Refusals are not kept.
//!
//! | A ruling that | Is |
//! |---|---|
//! | is fresh | used |
//! | is due | used, while it is asked for again |
//! | is long overdue, or may have missed a change | asked for again, and used only if nobody answers |
//! | has expired, was ended by a change, or has been refused since | never used |

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use hibernal_api::cached::{BRIEFLY, Epoch, Recent, Valid, Validity};
use parking_lot::Mutex;
use prost::Message;
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use super::changes::Changes;
use crate::proto::{Inquiry, Ruling};

/// From when the control plane last confirmed a ruling.
pub const LONGEST: Duration = Duration::from_hours(1);
/// How long a request waits for a new ruling when there is an old one.
const PATIENCE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A sweep is followed by a rest this many times as long, so a stream of changes costs control little.
const REST_FACTOR: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(30);

pub type Ask = Box<dyn Fn(Inquiry) -> BoxFuture<'static, Result<Ruling, Status>> + Send + Sync>;
/// An encoded inquiry.
type Key = Arc<[u8]>;
type Flight = Shared<BoxFuture<'static, Result<Entry, Status>>>;

pub struct Memory {
    ask: Ask,
    /// How long past due a ruling is used without waiting for the next.
    leeway: Duration,
    changes: Arc<Changes>,
    runtime: Handle,
    state: Mutex<State>,
    is_unanswered: AtomicBool,
}

struct State {
    entries: Recent<Key, Entry>,
    /// Only the one that is listed may store its outcome, so an older answer never replaces a newer.
    flights: HashMap<Key, (Flight, Arc<Basis>)>,
}

/// How things stood before an inquiry was sent.
struct Basis {
    epoch: Epoch,
    unchanged: Validity,
    heard: Validity,
}

#[derive(Clone)]
struct Entry {
    ruling: Arc<Ruling>,
    basis: Arc<Basis>,
    stands: Validity,
    due: Instant,
    overdue: Instant,
    used: Instant,
}

/// Whether it says nothing of what was asked.
pub fn is_no_answer(status: &Status) -> bool {
    use Code::*;
    matches!(status.code(), Unavailable | DeadlineExceeded | Internal | Unknown | Cancelled | Aborted)
}

impl Memory {
    pub fn start(most: usize, leeway: Duration, changes: &Arc<Changes>, ask: Ask) -> Arc<Self> {
        let memory = Arc::new(Self {
            ask,
            leeway,
            changes: changes.clone(),
            runtime: Handle::current(),
            state: Mutex::new(State { entries: Recent::new(most), flights: HashMap::new() }),
            is_unanswered: AtomicBool::new(false),
        });
        tokio::spawn(memory.clone().keep_warm());
        memory
    }

    /// `epoch` is the one whose end ends the ruling.
    pub async fn get(
        self: &Arc<Self>,
        inquiry: &Inquiry,
        epoch: &Epoch,
    ) -> Result<Valid<Arc<Ruling>>, Status> {
        let (key, now) = (key(inquiry), Instant::now());
        let Some(old) = self.standing(&key) else { return self.fly(&key, epoch).await.map(Entry::lend) };
        let is_trusted = old.basis.heard.holds() && now < old.overdue;
        if is_trusted || self.is_unanswered.load(Ordering::Relaxed) || !self.changes.are_heard() {
            if now >= old.due {
                drop(self.fly(&key, epoch));
            }
            return Ok(old.lend());
        }
        let status = match timeout(PATIENCE, self.fly(&key, epoch)).await {
            Ok(Err(status)) if is_no_answer(&status) => status,
            Ok(answered) => return answered.map(Entry::lend),
            Err(_) => {
                self.is_unanswered.store(true, Ordering::Relaxed);
                Status::unavailable("the control plane does not answer")
            }
        };
        self.standing(&key).map(Entry::lend).ok_or(status)
    }

    /// Forgets what was ruled, and asks now so that no request need wait.
    pub fn renew(self: &Arc<Self>, inquiry: &Inquiry, epoch: &Epoch) {
        let (key, mut state) = (key(inquiry), self.state.lock());
        state.entries.remove(&key);
        state.flights.remove(&key);
        drop(state);
        drop(self.fly(&key, epoch));
    }

    fn standing(&self, key: &Key) -> Option<Entry> {
        let mut state = self.state.lock();
        let entry = state.entries.get(key)?;
        entry.used = Instant::now();
        entry.stands.holds().then(|| entry.clone())
    }

    /// It goes on whether or not it is awaited. Callers share one, unless a change has overtaken it.
    fn fly(self: &Arc<Self>, key: &Key, epoch: &Epoch) -> Flight {
        let mut state = self.state.lock();
        if let Some((flight, _)) = state.flights.get(key).filter(|(_, basis)| basis.holds()) {
            return flight.clone();
        }
        let (unchanged, heard) = (epoch.validity(LONGEST), self.changes.stream.validity(LONGEST));
        let basis = Arc::new(Basis { epoch: epoch.clone(), unchanged, heard });
        let asking = self.runtime.spawn(self.clone().ask(key.clone(), basis.clone()));
        let flight = asking.map(|asked| asked.unwrap_or_else(|_| Err(Status::unavailable("it is stopping"))));
        let flight = flight.boxed().shared();
        state.flights.insert(key.clone(), (flight.clone(), basis));
        flight
    }

    async fn ask(self: Arc<Self>, key: Key, basis: Arc<Basis>) -> Result<Entry, Status> {
        let inquiry = Inquiry::decode(&*key).expect("it was encoded here");
        let mut outcome =
            (self.ask)(inquiry).await.map(|ruling| Entry::new(ruling, basis.clone(), self.leeway));
        let is_unanswered = outcome.as_ref().is_err_and(is_no_answer);
        self.is_unanswered.store(is_unanswered, Ordering::Relaxed);

        let mut state = self.state.lock();
        if state.flights.get(&key).is_some_and(|(_, listed)| Arc::ptr_eq(listed, &basis)) {
            state.flights.remove(&key);
            if let Ok(entry) = &mut outcome {
                entry.used = state.entries.remove(&key).map_or(entry.used, |old| old.used);
                state.entries.insert(key.clone(), entry.clone());
            } else if let Some(old) = state.entries.get(&key) {
                old.due = Instant::now() + RETRY_PAUSE;
            }
        }
        if outcome.is_err() && !is_unanswered {
            state.entries.remove(&key);
        }
        outcome
    }

    /// After a change, asks again for what it has ended, so that a later outage finds it remembered.
    async fn keep_warm(self: Arc<Self>) {
        let (mut seen, mut streams) = (0, self.changes.stream.validity(LONGEST));
        let mut is_unfinished = false;
        loop {
            if !std::mem::take(&mut is_unfinished) {
                seen = self.changes.any.ended(seen).await;
            }
            if !streams.holds() {
                streams = self.changes.stream.validity(LONGEST);
                self.is_unanswered.store(false, Ordering::Relaxed);
            }
            let (began, mut ended) = (Instant::now(), Vec::new());
            self.state.lock().entries.retain(|key, entry| {
                let is_kept = entry.used.elapsed() < LONGEST;
                ended.extend(
                    (is_kept && !entry.basis.holds()).then(|| (key.clone(), entry.basis.epoch.clone())),
                );
                is_kept
            });
            for (key, epoch) in ended.iter().take_while(|_| self.changes.are_heard()) {
                is_unfinished |= self.fly(key, epoch).await.is_err_and(|status| is_no_answer(&status));
            }
            sleep((began.elapsed() * REST_FACTOR).clamp(RETRY_PAUSE, LONGEST_REST)).await;
        }
    }
}

fn key(inquiry: &Inquiry) -> Key {
    inquiry.encode_to_vec().into()
}

impl Basis {
    fn holds(&self) -> bool {
        self.unchanged.holds() && self.heard.holds()
    }
}

impl Entry {
    fn new(ruling: Ruling, basis: Arc<Basis>, leeway: Duration) -> Self {
        let fresh_for = ruling.fresh_for.and_then(|it| Duration::try_from(it).ok()).unwrap_or_default();
        let expiry = ruling.expire_time.and_then(|time| SystemTime::try_from(time).ok());
        let stands = expiry.into_iter().fold(basis.unchanged.clone(), Validity::not_past);
        let (now, left) = (Instant::now(), stands.time_left());
        let fresh_for = fresh_for.min(LONGEST / 2);
        // What is about to expire would be refused by the time that it is shown.
        let leeway = if expiry.is_some() { leeway.min(left.saturating_sub(fresh_for) / 2) } else { leeway };
        let due = now + fresh_for;
        Self { ruling: Arc::new(ruling), basis, stands, due, overdue: due + leeway, used: now }
    }

    /// The caller remembers it too, but comes back in time to have it refreshed.
    fn lend(self) -> Valid<Arc<Ruling>> {
        let longest = self.due.saturating_duration_since(Instant::now()).clamp(RETRY_PAUSE, BRIEFLY);
        (self.ruling, self.stands.at_most(longest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A memory, and a stand-in for the control plane that gives whatever answer is set.
    struct Rig {
        memory: Arc<Memory>,
        changes: Arc<Changes>,
        answer: Arc<Mutex<Result<Ruling, Code>>>,
    }

    impl Rig {
        async fn remembering(ruling: Ruling) -> Self {
            let (changes, answer) = (Arc::new(Changes::heard()), Arc::new(Mutex::new(Ok(ruling))));
            let given = answer.clone();
            let ask =
                move |_| std::future::ready(given.lock().clone().map_err(|it| Status::new(it, ""))).boxed();
            let rig = Self { memory: Memory::start(8, LONGEST, &changes, Box::new(ask)), changes, answer };
            assert_eq!(rig.get().await, Code::Ok);
            rig
        }

        async fn get(&self) -> Code {
            let got = self.memory.get(&Inquiry::default(), &self.changes.access).await;
            got.map_or_else(|status| status.code(), |_| Code::Ok)
        }

        async fn get_while(&self, answer: Code) -> Code {
            *self.answer.lock() = Err(answer);
            self.get().await
        }
    }

    #[tokio::test]
    async fn a_ruling_outlasts_an_outage_but_not_a_change() {
        let rig = Rig::remembering(Ruling::default()).await;
        assert_eq!(rig.get_while(Code::Unavailable).await, Code::Ok);
        rig.changes.links.end();
        rig.changes.stream.end();
        assert_eq!(rig.get_while(Code::Internal).await, Code::Ok);
        rig.changes.access.end();
        assert_eq!(rig.get_while(Code::Unavailable).await, Code::Unavailable);
    }

    #[tokio::test]
    async fn a_change_that_was_missed_is_found_and_a_refusal_is_final() {
        let rig = Rig::remembering(Ruling::default()).await;
        rig.changes.stream.end();
        assert_eq!(rig.get_while(Code::Unauthenticated).await, Code::Unauthenticated);
        assert_eq!(rig.get_while(Code::Unavailable).await, Code::Unavailable);
    }

    #[tokio::test]
    async fn no_outage_extends_an_expiry() {
        let expired = Ruling { expire_time: Some(SystemTime::now().into()), ..Default::default() };
        assert_eq!(Rig::remembering(expired).await.get_while(Code::Unavailable).await, Code::Unavailable);
    }

    #[tokio::test(start_paused = true)]
    async fn what_a_change_has_ended_is_asked_for_again_ahead_of_need() {
        let rig = Rig::remembering(Ruling::default()).await;
        rig.changes.access.end();
        rig.changes.any.end();
        sleep(RETRY_PAUSE).await;
        assert_eq!(rig.get_while(Code::Unavailable).await, Code::Ok);
    }
}
