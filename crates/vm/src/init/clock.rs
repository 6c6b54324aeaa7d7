//! Keeping the wall clock near the host's, from times that may have been slow to arrive.

use std::time::Duration;

/// Less is not worth a step of the clock.
const LEAST_LAG: Duration = Duration::from_millis(20);
/// A step back upsets more, and a late time looks like a fast clock. So the lead must be large, and last.
const LEAST_LEAD: Duration = Duration::from_secs(1);
const LEADS_IN_A_ROW: usize = 5;

#[derive(Default)]
pub struct Drift {
    leads: Vec<Duration>,
}

impl Drift {
    /// What the clock should be set to, if anything.
    pub fn correct(&mut self, own: Duration, hosts: Duration) -> Option<Duration> {
        if own < hosts + LEAST_LEAD {
            self.leads.clear();
            return (hosts > own + LEAST_LAG).then_some(hosts);
        }
        self.leads.push(own - hosts);
        if self.leads.len() < LEADS_IN_A_ROW {
            return None;
        }
        self.leads.drain(..).min().map(|lead| own.saturating_sub(lead))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lag_is_mended_at_once_and_a_lead_only_if_it_lasts() {
        let (mut drift, at) = (Drift::default(), Duration::from_secs);
        let mut correct = |own, hosts| drift.correct(at(own), at(hosts));
        assert_eq!(correct(100, 101), Some(at(101)));
        for hosts in [90, 90, 90, 90, 100, 90, 97, 90, 90] {
            assert_eq!(correct(100, hosts), None);
        }
        assert_eq!(correct(100, 90), Some(at(97)));
    }
}
