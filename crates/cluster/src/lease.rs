//! Keeping a node's lease.

use std::convert::Infallible;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hibernal_api::cluster::Terms;
use hibernal_api::lease::Lease;
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

const RENEWALS_PER_LEASE: u32 = 4;
/// The node gives up this share of each lease, for clocks that differ in rate and for what is already on
/// its way out when it fences.
const MARGIN_SHARE: u32 = 8;
const REGISTER_TIMEOUT: Duration = Duration::from_secs(10);
const LEAST_RENEW_TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub trait Lessor: Sync {
    /// Renews that epoch, or with none registers under the nonce.
    fn ask(&self, epoch: Option<i64>, nonce: u64) -> impl Future<Output = Result<Terms, Status>> + Send;

    /// Asks another replica from now on. This one may be the only one that has lost the database.
    fn move_on(&self);
}

pub async fn keep(lease: &Lease, lessor: &impl Lessor) -> Infallible {
    let (mut epoch, mut period) = (None, LONGEST_PAUSE);
    let (mut pause, mut last_failure) = (FIRST_PAUSE, None);
    loop {
        let asked = lease.now();
        let patience = if epoch.is_some() { period.max(LEAST_RENEW_TIMEOUT) } else { REGISTER_TIMEOUT };
        if epoch.is_none() {
            lease.nonce.store(fastrand::u64(1..), SeqCst);
        }
        let answer = timeout(patience, lessor.ask(epoch, lease.nonce.load(SeqCst))).await;
        match answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("the control plane is not answering")))
        {
            Ok(terms) => {
                let until = asked + terms.duration - terms.duration / MARGIN_SHARE;
                if epoch.replace(terms.epoch).is_some() {
                    lease.last_until(until);
                } else {
                    lease.begin_term(until);
                    tracing::info!("registered, with epoch {}", terms.epoch);
                }
                if last_failure.take().is_some() {
                    tracing::info!("the lease holds");
                }
                (period, pause) = (terms.duration / RENEWALS_PER_LEASE, FIRST_PAUSE);
                sleep((asked + period).saturating_sub(lease.now())).await;
            }
            Err(status) if status.code() == Code::FailedPrecondition && epoch.is_some() => {
                lease.last_until(Duration::ZERO);
                epoch = None;
                tracing::warn!("the lease was revoked: {}", status.message());
            }
            Err(status) => {
                if last_failure.replace(status.code()) != Some(status.code()) {
                    let verb = if epoch.is_some() { "renew the lease" } else { "register" };
                    tracing::warn!("cannot {verb}: {}", status.message());
                }
                lessor.move_on();
                sleep(pause).await;
                pause = (pause * 2).min(period).min(LONGEST_PAUSE);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use hibernal_api::lease::Tenure;
    use parking_lot::Mutex;
    use tokio::time::{Instant, sleep_until};

    use super::*;

    /// A stand-in for the control plane, with a lease of 8 s, that takes half a second to answer.
    #[derive(Default)]
    struct Control(Mutex<State>);

    #[derive(Default)]
    struct State {
        epoch: i64,
        is_silent: bool,
    }

    impl Lessor for Control {
        async fn ask(&self, epoch: Option<i64>, _: u64) -> Result<Terms, Status> {
            sleep(Duration::from_millis(500)).await;
            if self.0.lock().is_silent {
                return std::future::pending().await;
            }
            let mut state = self.0.lock();
            match epoch {
                None => state.epoch += 1,
                Some(epoch) if epoch != state.epoch => return Err(Status::failed_precondition("gone")),
                Some(_) => {}
            }
            let (gateway_cas, storage) = Default::default();
            Ok(Terms { epoch: state.epoch, duration: Duration::from_secs(8), gateway_cas, storage })
        }

        fn move_on(&self) {}
    }

    #[tokio::test(start_paused = true)]
    async fn it_lapses_early_comes_back_with_its_epoch_and_ends_with_it() {
        let (start, control) = (Instant::now(), Control::default());
        let lease = Lease::new(move || start.elapsed());
        let tenure = Tenure::new(lease.clone());
        let story = async {
            lease.held().await;
            assert!(tenure.join());
            sleep_until(start + Duration::from_secs(21)).await;
            control.0.lock().is_silent = true;
            tenure.until_holding(false).await;
            // It last asked at 20 s, and was answered at 20.5 s.
            assert_eq!(start.elapsed(), Duration::from_secs(27));

            control.0.lock().is_silent = false;
            tenure.until_holding(true).await;
            assert_eq!(control.0.lock().epoch, 1);

            control.0.lock().epoch = 7;
            let revoked = Instant::now();
            tenure.until_holding(false).await;
            assert!(revoked.elapsed() <= Duration::from_secs(2));
            lease.held().await;
            assert_eq!(control.0.lock().epoch, 8);
            assert!(!tenure.holds() && tenure.join());
        };
        tokio::select! {
            never = keep(&lease, &control) => match never {},
            () = story => {}
        }
    }
}
