//! How many sandboxes each shelf should hold.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const WHILE_QUIET: usize = 2;
const WHILE_IN_USE: usize = 6;
const MOST: usize = 32;
/// Takes this close together come faster than a refill.
const BURST: Duration = Duration::from_secs(1);
/// How long a shelf stays ready for another burst like the last.
const MEMORY: Duration = Duration::from_mins(10);

pub struct Demand {
    pub last_use: Instant,
    recent: VecDeque<Instant>,
    /// The largest burst lately, and when it came.
    peak: (usize, Instant),
}

impl Demand {
    pub fn new(now: Instant) -> Self {
        Self { last_use: now, recent: VecDeque::new(), peak: (0, now) }
    }

    pub fn record(&mut self, now: Instant) {
        self.last_use = now;
        self.recent.retain(|take| now - *take < BURST);
        self.recent.push_front(now);
        self.recent.truncate(MOST);
        if self.recent.len() >= self.wanted(now) {
            self.peak = (self.recent.len(), now);
        }
    }

    pub fn wanted(&self, now: Instant) -> usize {
        let (burst, at) = self.peak;
        let in_use = self.recent.front().is_some_and(|take| now - *take < MEMORY);
        (if now - at < MEMORY { burst } else { 0 }).max(if in_use { WHILE_IN_USE } else { WHILE_QUIET })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Wish {
    pub count: usize,
    pub bytes_each: u64,
}

/// Deals the budget out one sandbox at a time, earlier wishes first, so that a busy shelf cannot take a
/// quiet one's last sandbox.
pub fn share(mut budget: u64, wishes: &[Wish]) -> Vec<usize> {
    let mut granted = vec![0; wishes.len()];
    for _ in 0..MOST {
        for (wish, granted) in wishes.iter().zip(&mut granted) {
            if *granted < wish.count && wish.bytes_each <= budget {
                *granted += 1;
                budget -= wish.bytes_each;
            }
        }
    }
    granted
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_shelf_follows_bursts_and_not_steady_use() {
        let start = Instant::now();
        let mut demand = Demand::new(start);
        assert_eq!(demand.wanted(start), WHILE_QUIET);
        (0..100).for_each(|second| demand.record(start + Duration::from_secs(second)));
        let later = start + Duration::from_secs(200);
        assert_eq!(demand.wanted(later), WHILE_IN_USE);
        (0..7).for_each(|_| demand.record(later));
        assert_eq!(demand.wanted(later + BURST * 5), 7);
        assert_eq!(demand.wanted(later + MEMORY), WHILE_QUIET);
        (0..500).for_each(|_| demand.record(later + MEMORY));
        assert_eq!(demand.wanted(later + MEMORY), MOST);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn shares_fit_the_budget_and_waste_none(
            budget in 0..2000u64,
            wishes in prop::collection::vec((0..=MOST, 1..300u64), 0..8),
        ) {
            let wishes: Vec<_> = wishes.into_iter().map(|(count, bytes_each)| Wish { count, bytes_each }).collect();
            let granted = share(budget, &wishes);
            let spent: u64 = wishes.iter().zip(&granted).map(|(wish, count)| wish.bytes_each * *count as u64).sum();
            prop_assert!(spent <= budget);
            for (wish, count) in wishes.iter().zip(granted) {
                prop_assert!(count == wish.count || (count < wish.count && wish.bytes_each > budget - spent));
            }
        }
    }
}
