//! One stream while it runs: its plan, its clock and its counts. Every engine drives one.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::cache::Cache;
use crate::cancel::Cancel;
use crate::depth::{DepthSearch, Step};
use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::outcome::{Outcome, Transfers};
use crate::picker::{Direction, Operation};
use crate::plan::{Next, Plan, Writes};
use crate::steady::Window;
use crate::usage::{Crew, Usage};
use crate::workload::Workload;
use crate::{tolerance, units};

/// How often a stream publishes its progress, and the longest that it sleeps without looking up.
pub(crate) const HEARTBEAT: Duration = Duration::from_millis(50);
const LEAST_FLOW_SLEEP: Duration = Duration::from_micros(50);

/// What the streams that run together share.
#[derive(Clone, Default)]
pub(crate) struct Control {
    pub cancel: Cancel,
    /// Set when a stream fails, or ends a job that stops all the others.
    pub halt: Cancel,
    /// The same for the streams of one group.
    pub group_halt: Cancel,
    pub moved_bytes: Arc<AtomicU64>,
    pub flow: Option<Flow>,
    pub steady_window: Option<Arc<Mutex<Window>>>,
}

impl Control {
    pub fn is_stopped(&self) -> bool {
        [&self.cancel, &self.halt, &self.group_halt].into_iter().any(Cancel::is_cancelled)
    }
}

pub(crate) struct Stream {
    pub control: Control,
    workload: Workload,
    plan: Plan,
    crew: Crew,
    depth_search: Option<DepthSearch>,
    in_flight: u32,
    /// It has found what it ran for: a full device, a steady state or a depth.
    has_ended: bool,
    started: Instant,
    /// `None` once the ramp is over.
    ramp: Option<Duration>,
    measured_from: Instant,
    usage_before: Usage,
    transfers: [Transfers; 2],
    syncs: Transfers,
    short_transfers: u64,
    errors: Option<(u64, i32)>,
    /// Bytes and operations.
    unpublished: (u64, u64),
    publish_at: Instant,
}

/// A stream after its last operation.
pub(crate) struct Finished {
    /// Its verdict on the cache is still to be made.
    pub outcome: Outcome,
    pub fetched_bytes: u64,
    /// For each file.
    pub written: Vec<Range<u64>>,
    pub writes: Writes,
}

impl Stream {
    /// Starts the clock.
    pub fn start(workload: &Workload, plan: Plan, crew: Crew, control: Control) -> Self {
        let (transfers, syncs, usage_before) =
            (Default::default(), Transfers::default(), crew.usage());
        let (workload, now) = (workload.clone(), Instant::now());
        Self {
            control,
            plan,
            crew,
            depth_search: DepthSearch::new(workload.latency_target, workload.depth, now),
            in_flight: 0,
            has_ended: false,
            started: now,
            ramp: Some(workload.ramp).filter(|ramp| !ramp.is_zero()),
            measured_from: now,
            usage_before,
            transfers,
            syncs,
            short_transfers: 0,
            errors: None,
            unpublished: (0, 0),
            publish_at: now,
            workload,
        }
    }

    pub fn next(&mut self, now: Instant) -> Next {
        let next = self.choose(now);
        match next {
            Next::Transfer(_) => {
                self.in_flight += 1;
                self.control.flow.iter().for_each(Flow::advance);
            }
            Next::Wait(time) => return Next::Wait(time.min(HEARTBEAT)),
            Next::Sync(..) => {}
            Next::Done => {
                self.has_ended = true;
                self.control.flow.iter().for_each(Flow::leave);
            }
        }
        next
    }

    fn choose(&mut self, now: Instant) -> Next {
        if self.has_ended || self.control.is_stopped() {
            return Next::Done;
        }
        let elapsed = now.saturating_duration_since(self.started);
        if self.ramp.take_if(|ramp| elapsed >= *ramp).is_some() {
            self.measure_from(now);
        }
        match self.pause() {
            Some(pause) if !self.plan.is_done(elapsed) => Next::Wait(pause),
            _ => self.plan.next(elapsed),
        }
    }

    /// How long to wait, if the depth search or the flow holds the stream back.
    fn pause(&self) -> Option<Duration> {
        if self.depth_search.as_ref().is_some_and(|search| self.in_flight >= search.depth) {
            return Some(HEARTBEAT);
        }
        let is_ahead = self.control.flow.as_ref().is_some_and(Flow::is_ahead);
        is_ahead.then(|| self.workload.flow.sleep.max(LEAST_FLOW_SLEEP))
    }

    fn measure_from(&mut self, now: Instant) {
        (self.transfers, self.syncs) = Default::default();
        (self.usage_before, self.measured_from) = (self.crew.usage(), now);
    }

    /// Counts a transfer that has ended. It fails if the workload does not go on after `moved`.
    pub fn transferred(
        &mut self,
        operation: Operation,
        moved: Result<usize>,
        time: Range<Instant>,
    ) -> Result<()> {
        self.in_flight -= 1;
        let bytes = match moved {
            Ok(bytes) => bytes,
            Err(error) => {
                self.plan.fell_short(operation, 0);
                return self.tolerate(operation.direction, error);
            }
        };
        if bytes < operation.bytes {
            self.plan.fell_short(operation, bytes);
            self.short_transfers += u64::from(!self.workload.fills_device);
        }
        if self.ramp.is_none() {
            self.transfers[operation.direction as usize]
                .record(bytes as u64, time.end - time.start);
        }
        self.publish(bytes as u64, time.end);
        self.judge_latency(&time)
    }

    fn tolerate(&mut self, direction: Direction, error: Error) -> Result<()> {
        let Error::Io { source, .. } = &error else { return Err(error) };
        let errno = tolerance::errno_of(source);
        if self.workload.fills_device && tolerance::is_full(errno) {
            self.has_ended = true;
        } else if self.workload.tolerance.allows(direction, errno) {
            self.errors.get_or_insert((0, errno.raw_os_error())).0 += 1;
        } else {
            return Err(error);
        }
        Ok(())
    }

    fn publish(&mut self, bytes: u64, now: Instant) {
        self.unpublished = (self.unpublished.0 + bytes, self.unpublished.1 + 1);
        if now < self.publish_at {
            return;
        }
        let (bytes, operations) = std::mem::take(&mut self.unpublished);
        self.control.moved_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.publish_at = now + HEARTBEAT;
        if let Some(window) = self.control.steady_window.as_ref().filter(|_| self.ramp.is_none()) {
            let mut window = lock(window);
            window.record(now, bytes, operations);
            self.has_ended |= window.is_steady;
        }
    }

    fn judge_latency(&mut self, time: &Range<Instant>) -> Result<()> {
        let latency = time.end - time.start;
        if self.workload.most_latency.is_some_and(|most| latency > most) {
            let problem = format!("an operation took {}, past max_latency", units::time(latency));
            return Err(self.workload.invalid(problem));
        }
        let search = self.depth_search.as_mut().filter(|_| !self.has_ended);
        match search.map_or(Step::GoOn, |search| search.record(time)) {
            Step::GoOn => {}
            Step::MeasureFromHere => self.measure_from(time.end),
            Step::Finish => self.has_ended = true,
            Step::Unreachable => {
                return Err(self.workload.invalid("latency_target is missed even at depth 1"));
            }
        }
        Ok(())
    }

    /// Counts a transfer that has just ended and picks the next step, under one lock.
    pub fn advance(
        stream: &Mutex<Self>,
        operation: Operation,
        moved: Result<usize>,
        issued: Instant,
    ) -> Result<(Instant, Next)> {
        let now = Instant::now();
        let mut stream = lock(stream);
        stream.transferred(operation, moved, issued..now)?;
        Ok((now, stream.next(now)))
    }

    pub fn needs_final_sync(&self) -> bool {
        let Workload { end_fsync, pattern, .. } = self.workload;
        end_fsync && pattern.writes() && !self.control.cancel.is_cancelled()
    }

    /// As [`Self::transferred`], for a sync.
    pub fn synced(&mut self, result: Result<()>, since: Instant) -> Result<()> {
        if self.ramp.is_none() && result.is_ok() {
            self.syncs.record(0, since.elapsed());
        }
        result.or_else(|error| self.tolerate(Direction::Write, error))
    }

    /// Stops the clock. The stream's helper threads must still be alive, to be counted.
    pub fn finish(&mut self, engine: &'static str) -> Finished {
        let elapsed = self.measured_from.elapsed();
        let (cpu, fetched_bytes) = self.crew.usage().since(&self.usage_before, elapsed);
        let [read, write] = self.transfers.clone();
        let short = self.short_transfers;
        let warning = (short > 0).then(|| format!("{short} operations moved less than a block"));
        let outcome = Outcome {
            verified_bytes: if self.workload.checks_reads() { read.bytes } else { 0 },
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
            errors: self.errors,
            is_steady: self.control.steady_window.as_ref().map(|window| lock(window).is_steady),
            latency_depth: self.depth_search.as_ref().map(|search| search.depth),
        };
        Finished {
            outcome,
            fetched_bytes,
            written: self.plan.written(),
            writes: self.plan.writes(),
        }
    }
}

pub(crate) fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}
