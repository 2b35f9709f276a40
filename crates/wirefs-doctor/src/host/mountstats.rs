//! The NFS client's counters for one mount, from /proc/self/mountstats.

use std::collections::BTreeMap;
use std::ops::Sub;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::System;
use super::mounts::unescape;
use crate::report::Calls;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MountStats {
    pub connections: u32,
    /// Those that were made, by name. READ includes READ_PLUS.
    pub calls: BTreeMap<String, Calls>,
}

impl MountStats {
    pub fn of(&self, name: &str) -> Calls {
        self.calls.get(name).copied().unwrap_or_default()
    }

    pub fn retransmissions(&self) -> u64 {
        let kinds = ["READ", "WRITE", "COMMIT"].map(|name| self.of(name));
        kinds.iter().map(|calls| calls.transmissions.saturating_sub(calls.count)).sum()
    }
}

impl Sub for MountStats {
    type Output = Self;

    fn sub(mut self, earlier: Self) -> Self {
        self.calls.retain(|name, calls| {
            *calls = calls.combine(earlier.of(name), u64::saturating_sub);
            calls.count > 0
        });
        self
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
    let name = match words.next().and_then(|word| word.strip_suffix(':')) {
        Some("xprt") => return stats.connections += 1,
        Some("READ_PLUS") => "READ",
        Some(name) if !name.contains(char::is_lowercase) => name,
        _ => return,
    };
    // The order of `_print_rpc_iostats` in net/sunrpc/stats.c.
    let numbers: Vec<u64> = words.map_while(|word| word.parse().ok()).collect();
    if let [
        count @ (1..),
        transmissions,
        _timeouts,
        sent,
        received,
        queued_millis,
        round_trip_millis,
        ..,
    ] = numbers[..]
    {
        let more = Calls {
            count,
            transmissions,
            bytes: sent.saturating_add(received),
            queued_millis,
            round_trip_millis,
        };
        stats.calls.insert(name.into(), stats.of(name).combine(more, u64::saturating_add));
    }
}
