//! One stream while it runs: its plan, its clock and its counts. Every engine drives one.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::cache::Cache;
use crate::cancel::Cancel;
use crate::outcome::{Outcome, Transfers};
use crate::picker::Operation;
use crate::plan::{Next, Plan};
use crate::usage::{Crew, Usage};
use crate::workload::Workload;

/// How often a stream publishes its progress, and the longest that it sleeps without looking up.
pub(crate) const HEARTBEAT: Duration = Duration::from_millis(50);

/// What the streams that run together share.
#[derive(Clone, Default)]
pub(crate) struct Control {
    pub cancel: Cancel,
    /// Set when a stream fails, or ends a job that stops the others.
    pub halt: Cancel,
    pub moved_bytes: Arc<AtomicU64>,
}

impl Control {
    pub fn is_stopped(&self) -> bool {
        self.cancel.is_cancelled() || self.halt.is_cancelled()
    }
}

pub(crate) struct Stream {
    pub control: Control,
    plan: Plan,
    checks_reads: bool,
    crew: Crew,
    started: Instant,
    /// `None` once the ramp is over.
    ramp: Option<Duration>,
    measured_from: Instant,
    usage_before: Usage,
    transfers: [Transfers; 2],
    syncs: Transfers,
    short_transfers: u64,
    unpublished_bytes: u64,
    publish_at: Instant,
}

/// A stream after its last operation.
pub(crate) struct Finished {
    /// Its verdict on the cache is still to be made.
    pub outcome: Outcome,
    pub fetched_bytes: u64,
    /// For each file.
    pub written: Vec<Range<u64>>,
    pub issued: u64,
}

impl Stream {
    /// Starts the clock.
    pub fn start(workload: &Workload, plan: Plan, crew: Crew, control: Control) -> Self {
        let (transfers, syncs, usage_before) =
            (Default::default(), Transfers::default(), crew.usage());
        let now = Instant::now();
        Self {
            control,
            plan,
            checks_reads: workload.checks_reads(),
            crew,
            started: now,
            ramp: Some(workload.ramp).filter(|ramp| !ramp.is_zero()),
            measured_from: now,
            usage_before,
            transfers,
            syncs,
            short_transfers: 0,
            unpublished_bytes: 0,
            publish_at: now,
        }
    }

    pub fn next(&mut self, now: Instant) -> Next {
        if self.control.is_stopped() {
            return Next::Done;
        }
        let elapsed = now.saturating_duration_since(self.started);
        if self.ramp.take_if(|ramp| elapsed >= *ramp).is_some() {
            self.usage_before = self.crew.usage();
            self.measured_from = now;
        }
        match self.plan.next(elapsed) {
            Next::Wait(time) => Next::Wait(time.min(HEARTBEAT)),
            next => next,
        }
    }

    pub fn transferred(&mut self, operation: Operation, bytes: usize, time: Range<Instant>) {
        self.short_transfers += u64::from(bytes < operation.bytes);
        let bytes = bytes as u64;
        if self.ramp.is_none() {
            self.transfers[operation.direction as usize].record(bytes, time.end - time.start);
        }
        self.unpublished_bytes += bytes;
        if time.end >= self.publish_at {
            let bytes = std::mem::take(&mut self.unpublished_bytes);
            self.control.moved_bytes.fetch_add(bytes, Ordering::Relaxed);
            self.publish_at = time.end + HEARTBEAT;
        }
    }

    /// Counts a transfer that has just ended and picks the next step, under one lock.
    pub fn advance(
        stream: &Mutex<Self>,
        operation: Operation,
        bytes: usize,
        issued: Instant,
    ) -> (Instant, Next) {
        let now = Instant::now();
        let mut stream = lock(stream);
        stream.transferred(operation, bytes, issued..now);
        (now, stream.next(now))
    }

    pub fn needs_final_sync(&self, workload: &Workload) -> bool {
        workload.end_fsync && workload.pattern.writes() && !self.control.cancel.is_cancelled()
    }

    pub fn synced(&mut self, since: Instant) {
        if self.ramp.is_none() {
            self.syncs.record(0, since.elapsed());
        }
    }

    /// Stops the clock. The stream's helper threads must still be alive, to be counted.
    pub fn finish(&mut self, engine: &'static str) -> Finished {
        let elapsed = self.measured_from.elapsed();
        let (cpu, fetched_bytes) = self.crew.usage().since(&self.usage_before, elapsed);
        let [read, write] = self.transfers.clone();
        let short = self.short_transfers;
        let warning = (short > 0).then(|| format!("{short} operations moved less than a block"));
        let outcome = Outcome {
            verified_bytes: if self.checks_reads { read.bytes } else { 0 },
            read,
            write,
            elapsed,
            cpu,
            cache: Cache::Unknown,
            engine,
            warnings: warning.into_iter().collect(),
            sync: self.syncs.clone(),
            stream_time: elapsed,
            connection: None,
            defers_commits: false,
        };
        Finished {
            outcome,
            fetched_bytes,
            written: self.plan.written(),
            issued: self.plan.issued(),
        }
    }
}

pub(crate) fn lock(stream: &Mutex<Stream>) -> MutexGuard<'_, Stream> {
    stream.lock().unwrap_or_else(PoisonError::into_inner)
}
