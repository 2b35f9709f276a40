//! The calls that a mount made for its own users.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The totals of one kind of call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Calls {
    pub count: u64,
    pub transmissions: u64,
    /// Sent and received.
    pub bytes: u64,
    /// From the start of a call until it was sent.
    pub queued_millis: u64,
    /// From then until its reply came.
    pub round_trip_millis: u64,
}

impl Calls {
    pub fn combine(self, other: Self, each: fn(u64, u64) -> u64) -> Self {
        Self {
            count: each(self.count, other.count),
            transmissions: each(self.transmissions, other.transmissions),
            bytes: each(self.bytes, other.bytes),
            queued_millis: each(self.queued_millis, other.queued_millis),
            round_trip_millis: each(self.round_trip_millis, other.round_trip_millis),
        }
    }

    /// The time that they all took, one after another.
    pub fn seconds(self) -> f64 {
        (self.queued_millis as f64 + self.round_trip_millis as f64) / 1e3
    }

    pub fn mean_seconds(self) -> f64 {
        self.seconds() / self.count.max(1) as f64
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Watched {
    pub seconds: f64,
    /// By the kernel's names for them.
    pub calls: BTreeMap<String, Calls>,
}

impl Watched {
    pub fn sum(&self, is_wanted: impl Fn(&str) -> bool) -> Calls {
        let wanted = self.calls.iter().filter(|(name, _)| is_wanted(name));
        wanted.fold(Calls::default(), |sum, (_, calls)| sum.combine(*calls, u64::saturating_add))
    }

    /// Each kind with its share of the time of all calls, largest first.
    pub fn by_time(&self) -> Vec<(&str, Calls, f64)> {
        let all = self.sum(|_| true).seconds().max(f64::MIN_POSITIVE);
        let shares =
            self.calls.iter().map(|(name, calls)| (&**name, *calls, calls.seconds() / all));
        let mut shares: Vec<_> = shares.collect();
        shares.sort_by(|a, b| b.2.total_cmp(&a.2).then(b.1.count.cmp(&a.1.count)));
        shares
    }
}
