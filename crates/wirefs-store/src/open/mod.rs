//! The files that are open: one shared table, and each thread's view of it.

pub(crate) mod cache;
pub(crate) mod descriptor;
mod direct;
pub(crate) mod node;
pub(crate) mod nodes;
pub(crate) mod parallel;
mod pattern;
pub(crate) mod streams;
pub(crate) mod sync;

use rustix::time::{ClockId, clock_gettime};

/// Milliseconds on a clock that moves once a tick and costs no system call.
#[inline]
pub(crate) fn now_ms() -> u64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}
