//! What each loop counts about itself, for metrics.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub(crate) fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }

    #[inline]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub(crate) fn add_time(&self, time: Duration) {
        self.add(time.as_nanos() as u64);
    }
}

/// Written only by one loop and its workers.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct LoopCounters {
    pub tcp_connections: Counter,
    pub rdma_connections: Counter,
    /// RDMA credits that the loop's connections hold now.
    pub credits: Counter,
    /// RDMA connections that were refused or ended in an error.
    pub rdma_failures: Counter,
    /// Asynchronous events of RDMA devices.
    pub rdma_events: Counter,
    /// Memory registered or deregistered on the loop's thread.
    pub registrations: Counter,
    pub calls: Counter,
    /// Calls that went on to a worker.
    pub parked_calls: Counter,
    /// Reads and writes that io_uring has completed.
    pub ring_transfers: Counter,
    /// Calls that had no room to wait, and whose client was told to try later.
    pub shed_calls: Counter,
    pub workers: Counter,
    /// Time that parked calls waited for a worker.
    pub queue_ns: Counter,
    /// Time that workers and io_uring spent on calls, which is mostly time on the disk.
    pub worker_ns: Counter,
    /// Time spent waiting for the network in the middle of a call or a reply.
    pub wire_ns: Counter,
    /// Heap allocations on the loop's thread.
    pub allocations: Counter,
    /// Locks that other cores share, taken on the loop's thread.
    pub shared_locks: Counter,
}
