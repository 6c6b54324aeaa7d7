//! What control replicas tell each other, so that none goes on with what another has changed.
//!
//! News only hurries things. Whatever is remembered also expires, and a replica that may have missed
//! some forgets everything.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hibernal_api::ate::Progress;
use hibernal_api::cached::Epoch;
use hibernal_store::Notice;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;
use tokio::time::{sleep, timeout};

use crate::Control;

const EPOCHS: [&str; 7] = ["access", "actors", "links", "ports", "rules", "credentials", "members"];
/// Between announcements, so that a run of changes costs few.
const PAUSE: Duration = Duration::from_millis(10);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);
const KEYS_PERIOD: Duration = Duration::from_secs(10);
const PROGRESS_PERIOD: Duration = Duration::from_millis(500);
const MEMBERS_PERIOD: Duration = Duration::from_mins(10);
const LONGEST_NOTICE: usize = 7000;
const MOST_UNTOLD: usize = 10_000;

/// A notice holds one to a line. A replica passes over what it does not know.
pub enum News {
    /// By its place in [`EPOCHS`].
    EpochEnded(usize),
    /// The signing keys have changed, or the master key that wraps.
    Keys,
    KeyProposed(String),
    KeyLacking,
    /// The actor with this uid has a new event, or is gone.
    Events(String),
    Vacancy,
    /// Each of these has a template's uid.
    Building(String, Progress),
    StopBuild(String),
    BuildEnded(String),
    Anything,
}

#[derive(Default)]
pub struct Replicas {
    has_others: bool,
    untold: Mutex<BTreeSet<String>>,
    has_news: Notify,
    /// How often each epoch was ended for another replica, which need not be told.
    echoes: [AtomicU64; EPOCHS.len()],
    keys_changed: Notify,
    /// Of other replicas' builds.
    pub progress: Mutex<HashMap<String, Progress>>,
}

impl Replicas {
    pub fn new(has_others: bool) -> Self {
        Self { has_others, ..Default::default() }
    }

    pub fn tell(&self, news: News) {
        if !self.has_others {
            return;
        }
        let (line, mut untold) = (news.to_string(), self.untold.lock());
        if untold.len() >= MOST_UNTOLD {
            *untold = [News::Anything.to_string()].into();
        }
        untold.extend((line.len() < LONGEST_NOTICE).then_some(line));
        self.has_news.notify_one();
    }

    fn next_notice(&self) -> Option<String> {
        let (mut untold, mut notice) = (self.untold.lock(), String::new());
        while untold.first().is_some_and(|line| notice.len() + line.len() < LONGEST_NOTICE) {
            notice.extend([untold.pop_first()?, "\n".into()]);
        }
        Some(notice).filter(|notice| !notice.is_empty())
    }
}

impl Control {
    /// Acts on it here, and has the others do so.
    pub(crate) fn spread(&self, news: News) {
        self.act_on(&news);
        self.replicas.tell(news);
    }

    /// It goes on until the operations under way at a shutdown have ended, since they make news too.
    pub(crate) fn keep_in_touch(self: &Arc<Self>, notices: Receiver<Notice>) {
        let control = self.clone();
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(async move {
            let epochs = futures::future::join_all((0..EPOCHS.len()).map(|it| control.report_ends(it)));
            tokio::join!(
                control.keep_telling(),
                control.keep_hearing(notices),
                control.report_builds(),
                epochs
            );
        }));
        self.until_stopping_do(self.clone().keep_keys_fresh());
        let control = self.clone();
        self.until_stopping_do(async move {
            loop {
                let _ = control.forget_lapsed_members().await;
                sleep(MEMBERS_PERIOD).await;
            }
        });
    }

    fn epoch(&self, which: usize) -> &Epoch {
        let (access, egress) = (&self.access, &self.epochs);
        [
            &access.epoch,
            &access.actors_epoch,
            &access.links_epoch,
            &access.ports_epoch,
            &egress.rules,
            &egress.credentials,
            &self.members.epoch,
        ][which]
    }

    async fn report_ends(&self, which: usize) {
        let (mut ends, mut told) = (0, 0);
        loop {
            ends = self.epoch(which).ended(ends).await;
            // An echo is counted before its end, so this is never too high.
            let own = ends.saturating_sub(self.replicas.echoes[which].load(Ordering::SeqCst));
            if own > told {
                told = own;
                self.replicas.tell(News::EpochEnded(which));
            }
        }
    }

    async fn report_builds(&self) {
        loop {
            sleep(PROGRESS_PERIOD).await;
            for (uid, build) in self.builds.lock().iter() {
                self.replicas.tell(News::Building(uid.clone(), build.progress()));
            }
        }
    }

    async fn keep_telling(&self) {
        loop {
            self.replicas.has_news.notified().await;
            while let Some(notice) = self.replicas.next_notice() {
                while self.store.announce(&notice).await.is_err() {
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
            sleep(PAUSE).await;
        }
    }

    async fn keep_hearing(self: &Arc<Self>, mut notices: Receiver<Notice>) {
        loop {
            match notices.recv().await {
                Ok(Notice::Heard(notice)) => {
                    for news in notice.lines().filter_map(News::parse) {
                        match news {
                            News::KeyProposed(id) => drop(tokio::spawn(self.clone().answer_proposal(id))),
                            news => self.act_on(&news),
                        }
                    }
                }
                Ok(Notice::Missed) | Err(RecvError::Lagged(_)) => self.act_on(&News::Anything),
                Err(RecvError::Closed) => return,
            }
        }
    }

    fn act_on(&self, news: &News) {
        match news {
            News::EpochEnded(which) => {
                self.replicas.echoes[*which].fetch_add(1, Ordering::SeqCst);
                self.epoch(*which).end();
            }
            News::Keys => self.replicas.keys_changed.notify_one(),
            News::KeyProposed(_) => {}
            News::KeyLacking => self.keys.objection.notify_waiters(),
            News::Events(uid) => self.audiences.tell(uid),
            News::Vacancy => self.launches.vacancy.notify_waiters(),
            News::Building(uid, progress) => {
                drop(self.replicas.progress.lock().insert(uid.clone(), progress.clone()))
            }
            News::StopBuild(uid) => self.builds.lock().get(uid).into_iter().for_each(|build| build.cancel()),
            News::BuildEnded(uid) => {
                self.replicas.progress.lock().remove(uid);
                self.build_ended.notify_waiters();
            }
            News::Anything => {
                let epochs = (0..EPOCHS.len()).map(News::EpochEnded);
                epochs.chain([News::Keys, News::Vacancy]).for_each(|news| self.act_on(&news));
                self.audiences.tell_all();
                self.replicas.progress.lock().clear();
                self.build_ended.notify_waiters();
            }
        }
    }

    async fn keep_keys_fresh(self: Arc<Self>) {
        loop {
            let _ = timeout(KEYS_PERIOD, self.replicas.keys_changed.notified()).await;
            let refresh = async {
                self.follow_rotation().await?;
                self.load_signers().await
            };
            if let Err(error) = refresh.await {
                tracing::warn!("cannot bring the keys up to date: {}", error.message());
            }
        }
    }
}

impl News {
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split(' ');
        let (kind, subject) = (words.next()?, words.next().unwrap_or_default().to_owned());
        Some(match kind {
            "epoch-ended" => Self::EpochEnded(EPOCHS.iter().position(|name| *name == subject)?),
            "keys" => Self::Keys,
            "key-proposed" => Self::KeyProposed(subject),
            "key-lacking" => Self::KeyLacking,
            "events" => Self::Events(subject),
            "vacancy" => Self::Vacancy,
            "building" => {
                Self::Building(subject, Progress::decode(&hex::decode(words.next()?).ok()?[..]).ok()?)
            }
            "stop-build" => Self::StopBuild(subject),
            "build-ended" => Self::BuildEnded(subject),
            "anything" => Self::Anything,
            _ => return None,
        })
    }
}

impl fmt::Display for News {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::EpochEnded(which) => write!(f, "epoch-ended {}", EPOCHS[*which]),
            Self::Keys => write!(f, "keys"),
            Self::KeyProposed(id) => write!(f, "key-proposed {id}"),
            Self::KeyLacking => write!(f, "key-lacking"),
            Self::Events(uid) => write!(f, "events {uid}"),
            Self::Vacancy => write!(f, "vacancy"),
            Self::Building(uid, progress) => {
                write!(f, "building {uid} {}", hex::encode(progress.encode_to_vec()))
            }
            Self::StopBuild(uid) => write!(f, "stop-build {uid}"),
            Self::BuildEnded(uid) => write!(f, "build-ended {uid}"),
            Self::Anything => write!(f, "anything"),
        }
    }
}
