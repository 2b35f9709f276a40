//! Tells when a load's speed has stopped changing. It is given the time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const SAMPLE_TIME: Duration = Duration::from_secs(1);

/// fio's `steadystate`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Criterion {
    /// Or else operations.
    pub counts_bytes: bool,
    /// The trend in a second, or else the furthest sample's distance from the mean.
    pub judges_slope: bool,
    pub limit: f64,
    /// The limit is a percentage of the mean.
    pub is_relative: bool,
}

/// What is asked of a workload. Nothing is, until it has a criterion and a window.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SteadyState {
    pub criterion: Option<Criterion>,
    pub window: Duration,
    pub ramp: Duration,
}

/// The latest rates of the streams that are judged as one.
pub(crate) struct Window {
    criterion: Criterion,
    ramp: Duration,
    len: usize,
    rates: VecDeque<f64>,
    sample_start: Option<Instant>,
    count: u64,
    pub is_steady: bool,
}

impl Window {
    pub fn new(SteadyState { criterion, window, ramp }: SteadyState) -> Option<Self> {
        Some(Self {
            criterion: criterion.filter(|_| !window.is_zero())?,
            ramp,
            len: window.as_secs().max(2) as usize,
            rates: VecDeque::new(),
            sample_start: None,
            count: 0,
            is_steady: false,
        })
    }

    pub fn record(&mut self, now: Instant, bytes: u64, operations: u64) {
        let start = *self.sample_start.get_or_insert(now + self.ramp);
        if now <= start || self.is_steady {
            return;
        }
        self.count += if self.criterion.counts_bytes { bytes } else { operations };
        if now - start < SAMPLE_TIME {
            return;
        }
        if self.rates.len() == self.len {
            self.rates.pop_front();
        }
        self.rates.push_back(self.count as f64 / (now - start).as_secs_f64());
        (self.sample_start, self.count) = (Some(now), 0);
        self.is_steady = self.rates.len() == self.len && self.meets_criterion();
    }

    fn meets_criterion(&self) -> bool {
        let Criterion { judges_slope, limit, is_relative, .. } = self.criterion;
        let mean = self.rates.iter().sum::<f64>() / self.len as f64;
        let deviations = self.rates.iter().map(|rate| rate - mean);
        let change = if judges_slope {
            let times = (0..self.len).map(|second| second as f64 - (self.len - 1) as f64 / 2.0);
            let covariance: f64 = times.clone().zip(deviations).map(|(x, y)| x * y).sum();
            (covariance / times.map(|x| x * x).sum::<f64>()).abs()
        } else {
            deviations.map(f64::abs).fold(0.0, f64::max)
        };
        change <= if is_relative { limit / 100.0 * mean } else { limit }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at whose end the operations in each second are first steady.
    fn steady_after(criterion: Criterion, operations: &[u64]) -> Option<u32> {
        let (window, ramp) = (Duration::from_secs(3), Duration::from_secs(1));
        let asked = SteadyState { criterion: Some(criterion), window, ramp };
        let (mut window, start) = (Window::new(asked).unwrap(), Instant::now());
        window.record(start, 0, 0);
        (1..).zip(operations).find_map(|(second, operations)| {
            window.record(start + SAMPLE_TIME * second, 0, *operations);
            window.is_steady.then_some(second)
        })
    }

    #[test]
    fn a_swing_has_no_slope_and_a_drift_has_little_spread() {
        let spread = Criterion { limit: 5.0, is_relative: true, ..Criterion::default() };
        let slope = Criterion { judges_slope: true, limit: 2.0, ..Criterion::default() };
        let (swing, drift) = ([0, 80, 120, 80, 120], [100, 100, 103, 106, 109]);
        assert_eq!([spread, slope].map(|it| steady_after(it, &swing)), [None, Some(4)]);
        assert_eq!([spread, slope].map(|it| steady_after(it, &drift)), [Some(4), None]);
    }
}
