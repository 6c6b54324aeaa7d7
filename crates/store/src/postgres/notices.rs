//! What replicas tell each other, by LISTEN and NOTIFY.

use std::sync::Arc;
use std::time::Duration;

use sqlx::Executor;
use sqlx::postgres::{PgListener, PgNotification, PgPoolOptions};
use tokio::sync::{broadcast, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use super::pool::{END_IF_SILENT, HEARTBEAT, Pool, SHORT_WAIT, within};
use crate::sql::sql;
use crate::{Error, Store};

const NOTICES: &str = "hibernal_notices";
/// As in the function `stamp_changes`.
const WRITES: &str = "hibernal_writes";
const BACKLOG: usize = 1024;
const PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    Heard(String),
    /// The connection was lost for a time, so anything may have been said.
    Missed,
}

impl Store {
    /// Tells the other replicas, in less than 7,900 bytes.
    pub async fn announce(&self, notice: &str) -> Result<(), Error> {
        if let Some(postgres) = self.postgres() {
            let signed = format!("{} {notice}", postgres.notices.speaker);
            self.write(sql!("SELECT pg_notify($1, $2)", NOTICES, &signed)).await?;
        }
        Ok(())
    }

    /// What the other replicas announce from now on. To lag is as to hear [`Notice::Missed`].
    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        static SILENCE: std::sync::LazyLock<broadcast::Sender<Notice>> =
            std::sync::LazyLock::new(|| broadcast::Sender::new(1));
        self.postgres().map_or(&*SILENCE, |postgres| &postgres.notices.heard).subscribe()
    }
}

#[derive(Clone)]
pub struct Notices {
    /// Marks this replica's own.
    speaker: String,
    heard: broadcast::Sender<Notice>,
    written: watch::Sender<()>,
}

impl Notices {
    pub async fn start(
        pool: Arc<Pool>,
        written: watch::Sender<()>,
        tasks: &mut JoinSet<()>,
    ) -> Result<Self, Error> {
        let speaker = uuid::Uuid::new_v4().to_string();
        let notices = Self { speaker, heard: broadcast::Sender::new(BACKLOG), written };
        tasks.spawn(notices.clone().keep_hearing(listen(&pool).await?, pool));
        Ok(notices)
    }

    async fn keep_hearing(self, mut listener: PgListener, pool: Arc<Pool>) {
        loop {
            self.hear_until_lost(listener).await;
            pool.forget_idle();
            listener = loop {
                sleep(PAUSE).await;
                if let Ok(listener) = listen(&pool).await {
                    break listener;
                }
            };
            let _ = self.heard.send(Notice::Missed);
            self.written.send_replace(());
        }
    }

    async fn hear_until_lost(&self, mut listener: PgListener) {
        loop {
            let next_beat = Instant::now() + HEARTBEAT;
            while let Ok(received) = timeout_at(next_beat, listener.try_recv()).await {
                let Ok(Some(notification)) = received else { return };
                self.hear(&notification);
            }
            if within(SHORT_WAIT, async { Ok(listener.execute("SELECT").await?) }).await.is_err() {
                return;
            }
        }
    }

    fn hear(&self, notification: &PgNotification) {
        if notification.channel() == WRITES {
            self.written.send_replace(());
        } else if let Some((speaker, notice)) = notification.payload().split_once(' ')
            && speaker != self.speaker
        {
            let _ = self.heard.send(Notice::Heard(notice.to_owned()));
        }
    }
}

async fn listen(pool: &Pool) -> Result<PgListener, Error> {
    let own = PgPoolOptions::new().max_connections(1).idle_timeout(None).max_lifetime(None);
    let own = own.connect_lazy_with(pool.options.clone());
    let listen = async {
        let mut listener = PgListener::connect_with(&own).await?;
        listener.eager_reconnect(false);
        listener.execute(END_IF_SILENT).await?;
        listener.listen_all([NOTICES, WRITES]).await?;
        Ok(listener)
    };
    within(SHORT_WAIT, listen).await
}
