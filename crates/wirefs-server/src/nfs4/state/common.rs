//! What all clients share: numbers, totals, and the times at which each needs attention.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use wirefs_sys::sync::SharedMutex;

use super::issued::{StateKey, key_of};
use crate::cluster::View;
use crate::file_state::Tally;

pub type Wake = Arc<dyn Fn() + Send + Sync>;

pub struct Common {
    pub lease: Duration,
    /// No other run of the server has it, so no id of another run matches (RFC 8881 §8.4.2).
    pub boot: u32,
    pub opens: Tally,
    pub delegations: Tally,
    /// Locked ranges, lock stateids and waiters.
    pub locks: Tally,
    pub layouts: Tally,
    /// For a cluster's metadata server.
    pub cluster: Option<Arc<View>>,
    serial: AtomicU64,
    xid: AtomicU32,
    timers: SharedMutex<Timers>,
    wake: Wake,
}

#[derive(Default)]
struct Timers {
    in_order: BTreeSet<(Instant, u64)>,
    by_client: FxHashMap<u64, Instant>,
}

impl Common {
    pub fn new(lease: Duration, boot: u32, wake: Wake) -> Self {
        Self {
            lease,
            boot,
            opens: Tally::default(),
            delegations: Tally::default(),
            locks: Tally::default(),
            layouts: Tally::default(),
            cluster: None,
            serial: 1.into(),
            xid: boot.into(),
            timers: SharedMutex::default(),
            wake,
        }
    }

    pub fn in_cluster(self, cluster: Option<Arc<View>>) -> Self {
        Self { cluster, ..self }
    }

    pub fn wake(&self) {
        (self.wake)();
    }

    pub fn new_key(&self) -> StateKey {
        key_of(self.boot, self.serial.fetch_add(1, Relaxed))
    }

    pub fn new_xid(&self) -> u32 {
        self.xid.fetch_add(1, Relaxed)
    }

    /// Has the client looked at by `time`. It then asks for its next time anew.
    pub fn remind(&self, client: u64, time: Instant) {
        let mut timers = self.timers.lock();
        if timers.by_client.get(&client).is_some_and(|&planned| planned <= time) {
            return;
        }
        let is_first = timers.in_order.first().is_none_or(|&(first, _)| time < first);
        if let Some(later) = timers.by_client.insert(client, time) {
            timers.in_order.remove(&(later, client));
        }
        timers.in_order.insert((time, client));
        drop(timers);
        if is_first {
            self.wake();
        }
    }

    pub fn forget_timer(&self, client: u64) {
        let mut timers = self.timers.lock();
        if let Some(time) = timers.by_client.remove(&client) {
            timers.in_order.remove(&(time, client));
        }
    }

    pub fn take_due(&self, now: Instant) -> Vec<u64> {
        let (mut timers, mut due) = (self.timers.lock(), Vec::new());
        while let Some(&(time, client)) = timers.in_order.first().filter(|(time, _)| *time <= now) {
            timers.in_order.remove(&(time, client));
            timers.by_client.remove(&client);
            due.push(client);
        }
        due
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.timers.lock().in_order.first().map(|&(time, _)| time)
    }
}
