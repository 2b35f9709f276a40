//! Says what went wrong with a connection or a device, at a bounded rate.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use wirefs_sys::sync::SharedMutex;
use wirefs_verbs::Device;

use crate::server::LoopCounters;
use crate::warnings::Warnings;

static WARNINGS: Warnings = Warnings::on("RDMA");

/// A peer that disconnects is no trouble.
pub(super) fn note_end(counters: &LoopCounters, device: &str, peer: SocketAddr, error: &io::Error) {
    if error.kind() == io::ErrorKind::ConnectionReset {
        return tracing::debug!("closed the RDMA connection from {peer}: {error}");
    }
    counters.rdma_failures.add(1);
    WARNINGS.warn(format_args!("the RDMA connection from {peer} on {device} failed: {error}"));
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
                WARNINGS.warn(format_args!(
                    "the RDMA device {} reports: {}",
                    own.name(),
                    event.name
                ));
            }
        }
        WATCHED.lock().retain(|device| *device != own);
    };
    if std::thread::Builder::new().name("wirefs-device".into()).spawn(read_all).is_ok() {
        watched.push(device.clone());
    }
}
