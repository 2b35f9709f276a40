//! What a run measured.

use std::time::Duration;

use hdrhistogram::Histogram;

use crate::cache::Cache;

/// Latencies are kept to within 1%.
const SIGNIFICANT_DIGITS: u8 = 2;
/// Longer latencies count as this.
const MAX_LATENCY_NS: u64 = 3_600_000_000_000;

/// The operations of one kind.
#[derive(Clone, Debug)]
pub struct Transfers {
    /// The bytes moved.
    pub bytes: u64,
    /// The operations completed.
    pub operations: u64,
    pub(crate) latency_ns: Histogram<u64>,
}

impl Default for Transfers {
    fn default() -> Self {
        let latency_ns = Histogram::new_with_max(MAX_LATENCY_NS, SIGNIFICANT_DIGITS)
            .expect("the bounds are constants");
        Self { bytes: 0, operations: 0, latency_ns }
    }
}

impl Transfers {
    /// The time from issue to completion that `percentile` per cent of the operations kept within.
    pub fn latency(&self, percentile: f64) -> Duration {
        Duration::from_nanos(self.latency_ns.value_at_percentile(percentile))
    }

    /// The mean time from issue to completion.
    pub fn mean_latency(&self) -> Duration {
        Duration::from_nanos(self.latency_ns.mean() as u64)
    }

    pub(crate) fn record(&mut self, bytes: u64, latency: Duration) {
        self.bytes += bytes;
        self.operations += 1;
        self.latency_ns.saturating_record(latency.as_nanos() as u64);
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.bytes += other.bytes;
        self.operations += other.operations;
        self.latency_ns.add(&other.latency_ns).expect("all histograms have the same bounds");
    }
}

/// Processor time of the load's threads and their io_uring workers, to the kernel's clock tick.
///
/// Interrupts, a mount's kernel threads and the server are not included.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Cpu {
    /// Time in user space.
    pub user: Duration,
    /// Time in the kernel.
    pub system: Duration,
    /// The share of one core, from 0 to 1, that the busiest thread used.
    pub busiest_thread: f64,
}

/// The result of a workload, summed over its streams.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The reads.
    pub read: Transfers,
    /// The writes.
    pub write: Transfers,
    /// The measured time of the longest stream.
    pub elapsed: Duration,
    /// What the load cost this host.
    pub cpu: Cpu,
    /// Whether the reads, or else the writes, measured a cache.
    pub cache: Cache,
    /// `psync`, `io_uring`, `threads` or `nfs`.
    pub engine: &'static str,
    /// What else a reader of the figures should know.
    pub warnings: Vec<String>,
    pub(crate) sync: Transfers,
    /// The measured times of the streams, added up.
    pub(crate) stream_time: Duration,
    /// The version, transport and connections of an `nfs://` run.
    pub(crate) connection: Option<String>,
    /// The client kept more uncommitted data than it does by default.
    pub(crate) defers_commits: bool,
    /// Read and found to be what was written.
    pub(crate) verified_bytes: u64,
    /// The failures that it went on after: how many, and the `errno` of the first.
    pub(crate) errors: Option<(u64, i32)>,
    /// Whether it reached the steady state, if it was to.
    pub(crate) is_steady: Option<bool>,
    /// The depth that kept the latency target, if it had one.
    pub(crate) latency_depth: Option<u32>,
}

impl Outcome {
    /// The bytes read and written.
    pub fn bytes(&self) -> u64 {
        self.read.bytes + self.write.bytes
    }

    /// The reads and writes completed.
    pub fn operations(&self) -> u64 {
        self.read.operations + self.write.operations
    }

    /// The speed of reads and writes together.
    pub fn bytes_per_second(&self) -> f64 {
        per_second(self.bytes(), self.elapsed)
    }

    /// The rate of reads and writes together.
    pub fn operations_per_second(&self) -> f64 {
        per_second(self.operations(), self.elapsed)
    }

    /// [`Transfers::latency`] over reads and writes together.
    pub fn latency(&self, percentile: f64) -> Duration {
        let mut all = self.read.clone();
        all.add(&self.write);
        all.latency(percentile)
    }

    /// `None` when too few clock ticks were counted to say.
    pub(crate) fn cpu_per_operation(&self) -> Option<Duration> {
        let total = self.cpu.user + self.cpu.system;
        (total >= Duration::from_millis(50) && self.operations() > 0)
            .then(|| total.div_f64(self.operations() as f64))
    }

    /// Sums streams that ran at the same time. There is at least one.
    pub(crate) fn sum(outcomes: impl IntoIterator<Item = Self>) -> Self {
        outcomes.into_iter().reduce(Self::with).expect("a workload has at least one stream")
    }

    pub(crate) fn add_errors(&mut self, errors: Option<(u64, i32)>) {
        let both = self.errors.into_iter().chain(errors);
        self.errors = both.reduce(|(count, first), (more, _)| (count + more, first));
    }

    fn with(mut self, other: Self) -> Self {
        self.cache = self.cache.combine(self.read.bytes, other.cache, other.read.bytes);
        self.read.add(&other.read);
        self.write.add(&other.write);
        self.sync.add(&other.sync);
        self.verified_bytes += other.verified_bytes;
        self.add_errors(other.errors);
        self.is_steady = self.is_steady.or(other.is_steady);
        self.latency_depth = self.latency_depth.or(other.latency_depth);
        self.elapsed = self.elapsed.max(other.elapsed);
        self.stream_time += other.stream_time;
        self.cpu.user += other.cpu.user;
        self.cpu.system += other.cpu.system;
        self.cpu.busiest_thread = self.cpu.busiest_thread.max(other.cpu.busiest_thread);
        for warning in other.warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
        self
    }
}

pub(crate) fn per_second(count: u64, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { count as f64 / time.as_secs_f64() }
}
