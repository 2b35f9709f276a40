//! The threads that run one loop's calls that have to wait in the kernel.

use std::sync::{Arc, Condvar, MutexGuard};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use wirefs_sys::Patience;
use wirefs_sys::sync::LocalMutex;

use super::counters::LoopCounters;
use super::job::Job;
use super::mailbox::{BackChannel, Kind};
use super::service::{Service, Step, Wait};
use super::shares::{Claim, Shares, WORKERS_PER_EXPORT_LIMIT};

pub(super) const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// Workers of one loop. They start on demand, and it takes 16 stalled exports to occupy them all.
const WORKERS_LIMIT: usize = 16 * WORKERS_PER_EXPORT_LIMIT;
/// A worker ends after this long without work.
const WORKER_LINGER: Duration = Duration::from_secs(3);
/// An endless series of brief calls goes to the back of the queue this often.
const SERIES_TURN: Duration = Duration::from_millis(100);
/// Brief calls are answered once this many, or this many bytes of them, have run.
const BRIEF_CALLS_PER_WAKE: usize = 16;
const BRIEF_BYTES_PER_WAKE: usize = 256 << 10;

/// A call that a worker has run, and that now waits for something of the loop's.
pub(super) type Returned<S> = (Job<S>, Wait);

struct Queue<S: Service> {
    shares: Shares<Job<S>>,
    threads: usize,
    /// The last to become idle is the warmest, and is woken first. The rest can then end.
    idle: Vec<Thread>,
    /// Whether a worker has been woken or started, and has not yet looked for a call.
    is_one_coming: bool,
    is_stopping: bool,
}

pub(super) struct Workers<S: Service> {
    pub service: Arc<S>,
    pub counters: Arc<LoopCounters>,
    returned: mpsc::UnboundedSender<Returned<S>>,
    queue: LocalMutex<Queue<S>>,
    worker_ended: Condvar,
}

impl<S: Service> Workers<S> {
    pub fn new(
        service: Arc<S>,
        counters: Arc<LoopCounters>,
        returned: mpsc::UnboundedSender<Returned<S>>,
    ) -> Arc<Self> {
        let (threads, idle, is_one_coming, is_stopping) = Default::default();
        let queue = Queue { shares: Shares::new(), threads, idle, is_one_coming, is_stopping };
        let (queue, worker_ended) = (LocalMutex::new(queue), Condvar::new());
        Arc::new(Self { service, counters, returned, queue, worker_ended })
    }

    /// Queues `job`, and returns what its export's calls now hold. No worker is woken until
    /// [`flush`](Self::flush).
    pub fn submit(&self, mut job: Job<S>, export: u64, is_brief: bool) -> usize {
        job.weigh_as(if is_brief { Kind::Brief } else { Kind::Long });
        let (peer, now) = (job.mailbox().peer, Instant::now());
        let series = is_brief.then_some(peer.connection);
        let claim = Claim { export, client: peer.address.ip(), series, bytes: job.bytes() };
        job.queued_at = now;
        let mut queue = self.queue.lock();
        queue.shares.push(claim, job, now);
        queue.shares.bytes_of(export)
    }

    pub fn flush(self: &Arc<Self>) {
        self.call_worker(self.queue.lock());
    }

    pub fn bytes_of(&self, export: u64) -> usize {
        self.queue.lock().shares.bytes_of(export)
    }

    /// Takes out calls that are queued for a stalled export: those of one connection, or of all.
    pub fn withdraw_stalled(&self, connection: Option<u64>) -> Vec<(Claim, Job<S>)> {
        let is_wanted = |job: &Job<S>| {
            job.may_be_shed && connection.is_none_or(|it| it == job.mailbox().peer.connection)
        };
        self.queue.lock().shares.withdraw_stalled(Instant::now(), is_wanted)
    }

    /// Waits, until `deadline` at most, for the workers to finish what is queued and end.
    pub fn stop(&self, deadline: Instant) {
        let mut queue = self.queue.lock();
        queue.is_stopping = true;
        queue.idle.iter().for_each(Thread::unpark);
        let patience = deadline.saturating_duration_since(Instant::now());
        drop(self.worker_ended.wait_timeout_while(queue, patience, |queue| queue.threads > 0));
    }

    /// Gets one more worker moving if a call waits. That worker does the same before it starts on
    /// its call, so a burst that one worker can clear wakes few.
    fn call_worker(self: &Arc<Self>, mut queue: MutexGuard<'_, Queue<S>>) {
        if !queue.shares.has_next() || queue.is_one_coming {
            return;
        }
        if let Some(worker) = queue.idle.pop() {
            queue.is_one_coming = true;
            drop(queue);
            worker.unpark();
        } else if queue.threads < WORKERS_LIMIT {
            let workers = self.clone();
            match thread::Builder::new().name("wirefs-worker".into()).spawn(|| workers.work()) {
                Ok(_) => (queue.threads, queue.is_one_coming) = (queue.threads + 1, true),
                Err(error) => tracing::warn!("cannot start a worker thread: {error}"),
            }
            self.counters.workers.set(queue.threads as u64);
        }
    }

    fn work(self: Arc<Self>) {
        let (mut local, this) = (self.service.local(), thread::current());
        let (mut worked_at, mut swept_at) = (Instant::now(), Instant::now());
        let mut now = worked_at;
        loop {
            if now - swept_at >= SWEEP_INTERVAL {
                self.service.sweep(&mut local);
                swept_at = now;
            }
            let mut queue = self.queue.lock();
            match queue.idle.iter().rposition(|idle| idle.id() == this.id()) {
                Some(index) => drop(queue.idle.remove(index)),
                None => queue.is_one_coming = false,
            }
            if let Some(first) = queue.shares.next() {
                self.call_worker(queue);
                let is_idle;
                (worked_at, is_idle) = self.run_series(&mut local, &this, first);
                now = worked_at;
                if !is_idle {
                    continue;
                }
            } else if queue.is_stopping || now - worked_at >= WORKER_LINGER {
                queue.shares.forget_idle();
                queue.threads -= 1;
                self.counters.workers.set(queue.threads as u64);
                return self.worker_ended.notify_one();
            } else {
                queue.idle.insert(0, this.clone());
                drop(queue);
            }
            thread::park_timeout(SWEEP_INTERVAL);
            now = Instant::now();
        }
    }

    /// Runs a call, and those that follow it in its series. Returns when the last ended, and
    /// whether there was nothing else to do then.
    fn run_series(
        &self,
        local: &mut S::Local,
        this: &Thread,
        (mut claim, mut job): (Claim, Job<S>),
    ) -> (Instant, bool) {
        let began = Instant::now();
        let (mut now, mut calls, mut bytes) = (began, 0, 0);
        loop {
            self.counters.queue_ns.add_time(now.saturating_duration_since(job.queued_at));
            job.may_be_shed = false;
            let step = job.run(&self.service, local, Patience::MayWait, true);
            let started = std::mem::replace(&mut now, Instant::now());
            self.counters.worker_ns.add_time(now - started);
            (calls, bytes) = (calls + 1, bytes + job.message.len());

            // It counts as idle before it replies, so that the client's next call finds it so.
            let mut queue = self.queue.lock();
            let next = queue.shares.end(&claim, now - began < SERIES_TURN, now);
            let is_idle = next.is_none() && !queue.shares.has_next() && !queue.is_stopping;
            if next.is_none() {
                queue.idle.push(this.clone());
            }
            drop(queue);

            let connection = self.conclude(job, step);
            if next.is_none() || calls >= BRIEF_CALLS_PER_WAKE || bytes >= BRIEF_BYTES_PER_WAKE {
                (calls, bytes) = (0, 0);
                connection.inspect(|connection| connection.0.wake());
            }
            let Some(next) = next else { return (now, is_idle) };
            (claim, job) = next;
        }
    }

    /// Returns the connection, if it has to be woken.
    fn conclude(&self, job: Job<S>, step: Step) -> Option<BackChannel> {
        let Step::Suspend(wait) = step else { return job.finish_from_worker(step == Step::Reply) };
        let connection = job.connection();
        // A loop that has stopped drops the call.
        let _ = self.returned.send((job, wait));
        Some(connection)
    }
}
