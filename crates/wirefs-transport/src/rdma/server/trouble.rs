//! Says what went wrong with a connection or a device, at a bounded rate.

use std::fmt::Arguments;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wirefs_sys::sync::SharedMutex;
use wirefs_verbs::Device;

use crate::server::LoopCounters;

/// At most this many lines are logged in each interval.
const LINES_PER_INTERVAL: u64 = 5;
const INTERVAL: Duration = Duration::from_secs(10);

fn warn(line: Arguments<'_>) {
    /// When the interval began, and how many lines have been due in it.
    static RECENT: SharedMutex<Option<(Instant, u64)>> = SharedMutex::new(None);
    let mut recent = RECENT.lock();
    let ended = recent.take_if(|(began, _)| began.elapsed() >= INTERVAL);
    let (_, due) = recent.get_or_insert_with(|| (Instant::now(), 0));
    *due += 1;
    match ended.map_or(0, |(_, due)| due.saturating_sub(LINES_PER_INTERVAL)) {
        _ if *due > LINES_PER_INTERVAL => {}
        0 => tracing::warn!("{line}"),
        left_out => tracing::warn!("{line} ({left_out} earlier lines on RDMA were left out)"),
    }
}

/// A peer that disconnects is no trouble.
pub(super) fn note_end(counters: &LoopCounters, device: &str, peer: SocketAddr, error: &io::Error) {
    if error.kind() == io::ErrorKind::ConnectionReset {
        return tracing::debug!("closed the RDMA connection from {peer}: {error}");
    }
    counters.rdma_failures.add(1);
    warn(format_args!("the RDMA connection from {peer} on {device} failed: {error}"));
}

/// Reads and counts a device's asynchronous events on a thread, unless one is doing so.
pub(super) fn watch(device: &Arc<Device>, counters: &Arc<LoopCounters>) {
    static WATCHED: SharedMutex<Vec<Arc<Device>>> = SharedMutex::new(Vec::new());
    let mut watched = WATCHED.lock();
    if watched.contains(device) {
        return;
    }
    let (own, counters) = (device.clone(), counters.clone());
    let read_all = move || {
        while let Ok(event) = own.next_event() {
            counters.rdma_events.add(1);
            if event.is_notable {
                warn(format_args!("the RDMA device {} reports: {}", own.name(), event.name));
            }
        }
        WATCHED.lock().retain(|device| *device != own);
    };
    if std::thread::Builder::new().name("wirefs-device".into()).spawn(read_all).is_ok() {
        watched.push(device.clone());
    }
}
