//! How long another member's beat has stood still.

use std::time::Duration;

/// It adds up only the time slept between two looks. So it needs no common clock, never overstates,
/// and does not blame others for a file system that stalls everybody.
#[derive(Clone, Copy, Debug, Default)]
pub struct Silence {
    beat: Option<u64>,
    lasted: Duration,
}

impl Silence {
    pub fn observe(&mut self, beat: u64, slept: Duration) {
        let lasted = if self.beat == Some(beat) { self.lasted + slept } else { Duration::ZERO };
        *self = Self { beat: Some(beat), lasted };
    }

    /// The margin is for clocks that run at different rates.
    pub fn outlasts(&self, failover_time: Duration) -> bool {
        self.lasted > failover_time + failover_time / 32
    }
}
