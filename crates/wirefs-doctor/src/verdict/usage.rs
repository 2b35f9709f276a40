//! Hosts that others keep busy, and storage that stalls or is slow to sync.

use super::suspects;
use crate::report::{Activity, Direction, Finding, Layer, Report, Severity, Work};
use crate::units::{millis, percent, rate};

/// What others must take of a host's cores, disks or threads, for the doctor to feel it.
const BUSY_SHARE: f64 = 0.4;
/// And of the wire, which the doctor measured beside them.
const BUSY_WIRE_SHARE: f64 = 0.25;
/// Flash and a cache with a battery sync in a small part of this.
pub const SLOW_SYNC_SECONDS: f64 = 0.004;
/// A slow sync takes as long as this many bare calls.
const SLOW_SYNC_CALLS: f64 = 5.0;
/// A stall takes this long, and this many times as long as the same change does otherwise.
const STALL_SECONDS: f64 = 1.0;
const STALL_FACTOR: f64 = 10.0;

pub fn busy_host(report: &Report) -> Option<Finding> {
    let layers = [Layer::Wire, Layer::Nfs, Layer::Mount];
    let wire = layers.into_iter().find_map(|layer| report.rate(layer, Direction::Read));
    let signs = |role: &str, idle: Activity| {
        let shares = [
            ("cores were", idle.cpu.map(|cpu| cpu.mean)),
            ("busiest disk was", idle.disk_busy.filter(|_| role == "server")),
            ("nfsd threads were", idle.threads_busy),
        ];
        let busy = shares.into_iter().filter_map(|(what, share)| {
            Some(format!("{what} {} busy", percent(share.filter(|share| *share >= BUSY_SHARE)?)))
        });
        let traffic = idle
            .network_bytes_per_second
            .filter(|traffic| wire.is_some_and(|wire| *traffic >= wire * BUSY_WIRE_SHARE));
        let all = busy.chain(traffic.map(|traffic| format!("network carried {}", rate(traffic))));
        all.map(|sign| format!("Before the doctor began, the {role}'s {sign}.")).collect::<Vec<_>>()
    };
    let hosts = [("server", report.counters.idle_server), ("client", report.counters.idle_client)];
    let evidence = hosts.into_iter().filter_map(|(role, idle)| Some(signs(role, idle?))).flatten();
    let title = "Other work keeps a host busy, so the figures are of what it leaves.";
    let finding = Finding::new("busy-host", Severity::Limit, title).because(evidence);
    let remedy = "See there what it is, and measure again without it:";
    (!finding.evidence.is_empty()).then(|| {
        finding.fixed_by(remedy, vec!["top -b -n 1 | head -n 15".into(), "iostat -xm 2 2".into()])
    })
}

pub fn storage_stalls(report: &Report) -> Option<Finding> {
    let seen = report.counters.steadiness.filter(|_| suspects::outage_seconds(report).is_none())?;
    let (quickest, slowest) = seen.quickest_change_seconds.zip(seen.slowest_change_seconds)?;
    let evidence = format!(
        "With no load, making and removing a file took from {} to {slowest:.1} s.",
        millis(quickest)
    );
    let remedy = "Look on the server for snapshots, freezes, failovers or a disk that retries:";
    let commands = vec!["dmesg | tail -n 30".into(), "iostat -xm 1".into()];
    let finding = Finding::new("storage-stalls", Severity::Limit, "Changes stop now and then.");
    (slowest >= STALL_SECONDS.max(quickest * STALL_FACTOR))
        .then(|| finding.because([evidence]).fixed_by(remedy, commands))
}

pub fn slow_sync(report: &Report) -> Option<Finding> {
    // A slow sync holds back every layer, and the quickest leaves the mount's own settings out.
    let quickest = |work| {
        let paces = [Layer::Nfs, Layer::Mount].map(|layer| report.pace(work, layer));
        Some(1.0 / paces.into_iter().flatten().reduce(f64::max)?)
    };
    let (sync, call) = (quickest(Work::SyncedWrites)?, quickest(Work::SingleReads)?);
    let at_server = report.pace(Work::SyncedWrites, Layer::Disk).map(|pace| 1.0 / pace);
    let is_slow = sync - call >= SLOW_SYNC_SECONDS
        && sync >= call * SLOW_SYNC_CALLS
        && at_server.is_none_or(|time| time >= SLOW_SYNC_SECONDS)
        && storage_stalls(report).is_none();
    is_slow.then(|| {
        let evidence =
            format!("A synced write of 4 KiB takes {}, and a read {}.", millis(sync), millis(call));
        let finding = slow_sync_finding().because([evidence]);
        let Some(time) = at_server else { return finding };
        finding
            .because([format!("On the server itself, that write takes {}.", millis(time))])
            .gaining(sync / call.max(sync - time))
    })
}

pub fn slow_sync_finding() -> Finding {
    let remedy = "Every close of a written file, and every new name, waits for that too. It takes flash, or a \
                  write cache that survives a power cut. To see the wait, run this on the server under load:";
    Finding::new("slow-sync", Severity::Limit, "The storage is slow to make a write durable.")
        .fixed_by(remedy, vec!["iostat -xm 2".into()])
}
