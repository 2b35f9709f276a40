//! Finds the greatest depth at which a latency target is kept. It is given the time.

use std::ops::Range;
use std::time::{Duration, Instant};

/// fio's `latency_target`. Nothing is asked while the latency is zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LatencyTarget {
    pub latency: Duration,
    /// How long each depth is tried.
    pub window: Duration,
    pub percentile: f64,
    /// The search starts over whenever the depth that it found misses the target.
    pub keeps_running: bool,
}

impl Default for LatencyTarget {
    fn default() -> Self {
        let (latency, window) = Default::default();
        Self { latency, window, percentile: 100.0, keeps_running: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    GoOn,
    /// The depth is found, and one more window at it gives the figures.
    MeasureFromHere,
    Finish,
    /// Even one operation at a time takes too long.
    Unreachable,
}

pub(crate) struct DepthSearch {
    target: LatencyTarget,
    most: u32,
    pub depth: u32,
    /// The greatest depth that has kept the target, and the least that has not.
    kept: u32,
    missed: u32,
    window_start: Instant,
    operations: u64,
    late_operations: u64,
}

impl DepthSearch {
    pub fn new(target: LatencyTarget, most: u32, now: Instant) -> Option<Self> {
        (!target.latency.is_zero()).then_some(Self {
            target,
            most,
            depth: 1,
            kept: 0,
            missed: most + 1,
            window_start: now,
            operations: 0,
            late_operations: 0,
        })
    }

    fn is_found(&self) -> bool {
        self.kept + 1 == self.missed
    }

    pub fn record(&mut self, time: &Range<Instant>) -> Step {
        if time.start < self.window_start {
            return Step::GoOn;
        }
        self.operations += 1;
        self.late_operations += u64::from(time.end - time.start > self.target.latency);
        // A window holds a full queue at least, however short it is.
        if time.end - self.window_start < self.target.window || self.operations < self.depth.into()
        {
            return Step::GoOn;
        }
        let on_time = (self.operations - self.late_operations) as f64 / self.operations as f64;
        (self.window_start, self.operations, self.late_operations) = (time.end, 0, 0);
        self.end_window(on_time * 100.0 >= self.target.percentile)
    }

    fn end_window(&mut self, has_kept: bool) -> Step {
        match (self.is_found(), has_kept) {
            (true, _) if !self.target.keeps_running => return Step::Finish,
            (true, false) => (self.kept, self.missed) = (0, self.most + 1),
            (_, true) => self.kept = self.depth,
            (false, false) if self.depth == 1 => return Step::Unreachable,
            (false, false) => self.missed = self.depth,
        }
        self.depth = (self.kept * 2).min(self.kept.midpoint(self.missed)).max(1);
        match self.is_found() && !self.target.keeps_running {
            true => Step::MeasureFromHere,
            false => Step::GoOn,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The depths of the windows, and the last step, where each operation in flight costs 1 ms.
    fn search(target_micros: u64, most: u32) -> (Vec<u32>, Step) {
        let latency = Duration::from_micros(target_micros);
        let (target, mut now) = (LatencyTarget { latency, ..Default::default() }, Instant::now());
        let (mut search, mut depths) = (DepthSearch::new(target, most, now).unwrap(), Vec::new());
        loop {
            let depth = search.depth;
            let time = now..now + Duration::from_millis(depth.into());
            depths.push(depth);
            now = time.end;
            match (0..depth).fold(Step::GoOn, |_, _| search.record(&time)) {
                Step::GoOn | Step::MeasureFromHere => {}
                step => return (depths, step),
            }
        }
    }

    #[test]
    fn the_depth_doubles_until_it_misses_and_is_then_bisected() {
        assert_eq!(search(11_000, 128), (vec![1, 2, 4, 8, 16, 12, 10, 11, 11], Step::Finish));
        assert_eq!(search(11_000, 3), (vec![1, 2, 3, 3], Step::Finish));
        assert_eq!(search(500, 128), (vec![1], Step::Unreachable));
    }
}
