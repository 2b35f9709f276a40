//! Experiments on the doctor's own load.

use serde::{Deserialize, Serialize};

use crate::units::{count, median, pace, rate};

/// A smaller gain is within what two runs of one load differ by on a shared machine.
const REAL_GAIN: f64 = 1.3;
/// A pair with a smaller gain speaks against the change.
const PAIR_GAIN: f64 = 1.1;

/// The one thing that an experiment changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    /// The size of each call.
    CallSize,
    /// The calls that a client has in flight.
    CallsInFlight,
    /// The reads that the server's storage has in flight.
    DiskDepth,
    /// Whether reads find their data in the server's memory.
    ServerCache,
    /// Whether bare TCP crosses the network.
    Path,
    ReadAhead,
    /// How much is written between waits for the server.
    WriteBehind,
    Connections,
    Streams,
    /// Whether `stat` asks the server. Its samples are operations a second.
    AttributeCache,
    /// One from a later release.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arm {
    pub label: String,
    /// Bytes a second. Samples of the same index in two arms were taken back to back.
    pub samples: Vec<f64>,
}

impl Arm {
    pub fn rate(&self) -> f64 {
        median(self.samples.iter().copied())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experiment {
    pub change: Change,
    /// What both arms have in common.
    pub load: String,
    pub before: Arm,
    pub after: Arm,
}

impl Experiment {
    fn gains(&self) -> impl Iterator<Item = f64> {
        let pairs = self.before.samples.iter().zip(&self.after.samples);
        pairs.filter(|(before, _)| **before > 0.0).map(|(before, after)| after / before)
    }

    /// The median over the pairs, so that a busy spell of the machine cancels out.
    pub fn gain(&self) -> f64 {
        median(self.gains())
    }

    pub fn least_gain(&self) -> f64 {
        self.gains().reduce(f64::min).unwrap_or(0.0)
    }

    /// Whether the gain is large, and at least three pairs in four agree.
    pub fn is_confirmed(&self) -> bool {
        let (pairs, against) = (self.gains().count(), self.gains().filter(|g| *g < PAIR_GAIN));
        pairs > 1 && self.gain() >= REAL_GAIN && against.count() * 4 <= pairs
    }

    /// Whether more pairs would hardly change the outcome.
    pub fn is_settled(&self) -> bool {
        self.gains().count() > 1
            && (self.gains().all(|gain| gain < REAL_GAIN)
                || self.gains().all(|gain| gain > REAL_GAIN * REAL_GAIN))
    }

    /// What writes one of its rates, with the unit.
    pub fn unit(&self) -> fn(f64) -> String {
        if self.change == Change::AttributeCache { pace } else { rate }
    }

    pub fn describe(&self) -> String {
        let arm = |arm: &Arm| format!("{} {}", self.unit()(arm.rate()), arm.label);
        let pairs = count(self.gains().count() as u64, "pair");
        format!("{}: {}, {} ({pairs}).", self.load, arm(&self.before), arm(&self.after))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn experiment(before: &[f64], after: &[f64]) -> Experiment {
        let arm = |samples: &[f64]| Arm { label: String::new(), samples: samples.into() };
        let (before, after) = (arm(before), arm(after));
        Experiment { change: Change::Streams, load: String::new(), before, after }
    }

    #[test]
    fn a_busy_spell_that_slows_both_arms_cancels_out() {
        let paired = experiment(&[100.0, 10.0, 90.0], &[200.0, 20.0, 180.0]);
        assert_eq!(paired.gain(), 2.0);
        assert!(paired.is_confirmed());
    }

    #[test]
    fn pairs_that_disagree_confirm_nothing() {
        assert!(!experiment(&[100.0, 100.0, 100.0], &[300.0, 90.0, 150.0]).is_confirmed());
        assert!(!experiment(&[100.0], &[300.0]).is_confirmed());
        assert!(!experiment(&[0.0, 0.0], &[1.0, 1.0]).is_confirmed());
    }
}
