//! The NFS client's counters for one mount, from /proc/self/mountstats.

use std::ops::Sub;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::System;
use super::mounts::unescape;

/// The totals of one kind of call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Calls {
    pub count: u64,
    pub transmissions: u64,
    /// From the start of a call until it was sent.
    pub queued_millis: u64,
    /// From then until its reply came.
    pub round_trip_millis: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MountStats {
    pub connections: u32,
    /// READ and READ_PLUS.
    pub reads: Calls,
    pub writes: Calls,
    pub commits: Calls,
}

impl MountStats {
    pub fn retransmissions(&self) -> u64 {
        let kinds = [self.reads, self.writes, self.commits];
        kinds.iter().map(|calls| calls.transmissions.saturating_sub(calls.count)).sum()
    }
}

impl Sub for Calls {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            count: self.count.saturating_sub(earlier.count),
            transmissions: self.transmissions.saturating_sub(earlier.transmissions),
            queued_millis: self.queued_millis.saturating_sub(earlier.queued_millis),
            round_trip_millis: self.round_trip_millis.saturating_sub(earlier.round_trip_millis),
        }
    }
}

impl Sub for MountStats {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            connections: self.connections,
            reads: self.reads - earlier.reads,
            writes: self.writes - earlier.writes,
            commits: self.commits - earlier.commits,
        }
    }
}

impl System {
    /// `None` unless an NFS mount is uppermost at `point`.
    pub fn mount_stats(&self, point: &Path) -> Option<MountStats> {
        let table = std::fs::read(self.0.join("proc/self/mountstats")).ok()?;
        let (mut stats, mut is_ours) = (MountStats::default(), false);
        for line in table.split(|byte| *byte == b'\n') {
            if line.starts_with(b"device ") || line.starts_with(b"no device ") {
                // "device SOURCE mounted on POINT with fstype TYPE"
                let named = line.split(|byte| *byte == b' ').nth(4).map(unescape);
                is_ours = named.as_deref() == Some(point.as_os_str().as_bytes());
                if is_ours {
                    stats = MountStats::default();
                }
            } else if is_ours {
                add_line(&mut stats, &String::from_utf8_lossy(line));
            }
        }
        (stats.connections > 0).then_some(stats)
    }
}

fn add_line(stats: &mut MountStats, line: &str) {
    let mut words = line.split_whitespace();
    let calls = match words.next() {
        Some("xprt:") => return stats.connections += 1,
        Some("READ:" | "READ_PLUS:") => &mut stats.reads,
        Some("WRITE:") => &mut stats.writes,
        Some("COMMIT:") => &mut stats.commits,
        _ => return,
    };
    // The order of `_print_rpc_iostats` in net/sunrpc/stats.c.
    let numbers: Vec<u64> = words.map_while(|word| word.parse().ok()).collect();
    if let [count, transmissions, _timeouts, _sent, _received, queued, round_trip, ..] = numbers[..]
    {
        calls.count += count;
        calls.transmissions += transmissions;
        calls.queued_millis += queued;
        calls.round_trip_millis += round_trip;
    }
}
