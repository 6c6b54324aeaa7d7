//! What a running sandbox's guests are told and asked.

use anyhow::{Context, Result};
use futures::FutureExt;
use futures::future::{join_all, select_all};
use hibernal_guest::{Incarnation, Report, Status};

use super::{GUEST_TIMEOUT, Sandbox};
use crate::guest::{CallFailure, CallInput, Replies};

/// What the guests made of a greeting.
#[derive(Clone, Copy, Debug, Default)]
pub struct Greeted {
    pub is_clone: bool,
    pub had_completed: bool,
}

impl Sandbox {
    /// Tells the guests whose they are. It may come before they run.
    pub fn greet(&self, incarnation: &Incarnation) {
        self.guests.iter().for_each(|guest| guest.greet(incarnation.clone()));
    }

    /// Returns once a clone's processes have their own randomness.
    pub async fn greeted(&self) -> Result<Greeted> {
        let answers = async {
            let reports = join_all(self.guests.iter().map(|guest| guest.greeted())).await;
            let reports =
                reports.into_iter().collect::<Option<Vec<_>>>().context("the guest talks nonsense")?;
            Ok(Greeted {
                is_clone: reports.iter().any(|report| report.is_clone),
                had_completed: reports.iter().any(|report| report.had_completed),
            })
        };
        self.while_alive(answers, GUEST_TIMEOUT).await
    }

    pub async fn call(
        &self,
        container: usize,
        method: &str,
        request: &[u8],
    ) -> Result<(CallInput, Replies), CallFailure> {
        if !self.spec.runtime.takes_calls {
            return Err(CallFailure::GuestIsOld);
        }
        self.guests[container].calls.open(method, request).await
    }

    /// Ends every call.
    pub fn hang_up(&self) {
        self.guests.iter().for_each(|guest| guest.calls.hang_up());
    }

    /// Whether a command is at work with nobody following it.
    pub fn is_busy(&self) -> bool {
        self.guests.iter().any(|guest| guest.read(|report| report.is_busy))
    }

    /// That of the container that runs to completion, once it has.
    pub fn exit_code(&self) -> Option<i32> {
        self.guests.iter().find_map(|guest| guest.read(code))
    }

    /// Waits for the same.
    pub async fn completed(&self) -> i32 {
        let waits = self.guests.iter().map(|guest| guest.until(|report| code(report).is_some()).boxed());
        match select_all(waits).await.0.as_ref().and_then(code) {
            Some(code) => code,
            None => std::future::pending().await,
        }
    }
}

fn code(report: &Report) -> Option<i32> {
    if let Status::Completed { code } = report.status { Some(code) } else { None }
}
