//! Clocks that move once a tick and cost no system call.

use rustix::time::{ClockId, clock_gettime};

use crate::attributes::Time;

/// Milliseconds since some moment in the past.
#[inline]
pub(crate) fn now_ms() -> u64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

/// The time that the kernel would give a file that changed now.
#[inline]
pub(crate) fn file_time() -> Time {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    Time { seconds: now.tv_sec, nanoseconds: now.tv_nsec as u32 }
}
