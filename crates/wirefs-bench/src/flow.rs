//! Keeps the operations of streams that run together in proportion to their weights.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// In a round, each stream issues as many operations as its weight.
const ROUND: u64 = 1 << 20;
/// How far a stream may get ahead of the slowest, so that it need not sleep after each operation.
const LEAD: u64 = 16 * ROUND;
/// The position of a stream that has not started, or has ended.
const ABSENT: u64 = u64::MAX;

/// fio's `flow`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Membership {
    pub id: u64,
    /// 0 keeps a workload out of any flow.
    pub weight: u32,
    /// How long a stream that is ahead pauses.
    pub sleep: Duration,
}

/// One stream's part in a flow.
#[derive(Clone)]
pub(crate) struct Flow {
    positions: Arc<[AtomicU64]>,
    own: usize,
    step: u64,
}

impl Flow {
    /// A part for each of the `weights`, none of which is 0.
    pub fn among(weights: &[u32]) -> Vec<Self> {
        let positions: Arc<[_]> = weights.iter().map(|_| AtomicU64::new(ABSENT)).collect();
        let part = |(own, weight): (usize, &u32)| Self {
            positions: positions.clone(),
            own,
            step: ROUND.div_ceil((*weight).into()),
        };
        weights.iter().enumerate().map(part).collect()
    }

    fn slowest(&self) -> u64 {
        self.positions.iter().map(|position| position.load(Relaxed)).min().unwrap_or(ABSENT)
    }

    /// One that comes late has nothing to catch up on.
    pub fn join(&self) {
        let start = Some(self.slowest()).filter(|slowest| *slowest != ABSENT);
        self.positions[self.own].store(start.unwrap_or(0), Relaxed);
    }

    pub fn leave(&self) {
        self.positions[self.own].store(ABSENT, Relaxed);
    }

    pub fn is_ahead(&self) -> bool {
        let own = self.positions[self.own].load(Relaxed);
        own != ABSENT && own.saturating_sub(self.slowest()) >= LEAD
    }

    pub fn advance(&self) {
        self.positions[self.own].fetch_add(self.step, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_until_ahead(flow: &Flow) -> usize {
        (0..1000).take_while(|_| !flow.is_ahead()).map(|_| flow.advance()).count()
    }

    #[test]
    fn streams_keep_their_proportion_while_both_are_there() {
        let [light, heavy] = &Flow::among(&[1, 8])[..] else { panic!("there are two") };
        light.join();
        assert_eq!(run_until_ahead(light), 1000);
        heavy.join();
        assert_eq!([light, heavy, light, heavy].map(run_until_ahead), [16, 256, 32, 256]);
        light.leave();
        assert_eq!(run_until_ahead(heavy), 1000);
    }
}
