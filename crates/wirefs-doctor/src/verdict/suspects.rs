//! What the settings and counters alone give reason to suspect. The run tests each suspect by an
//! experiment, and the verdict weighs the two together.

use crate::report::Report;
use crate::units::{KIB, MIB};

/// Enough to fill any link that one reader can keep up with.
pub const AMPLE_READ_AHEAD_BYTES: u64 = 16 * MIB;
/// What Linux gives an NFS mount since 5.4.
pub const DEFAULT_READ_AHEAD_BYTES: u64 = 128 * KIB;
/// What rpc.nfsd starts, at the least, unless told otherwise.
pub const DEFAULT_THREADS: u32 = 8;
/// Fewer calls than this in flight cannot keep a server busy.
const FEW_SLOTS: f64 = 12.0;
/// Three handshakes in a row are hardly lost by chance.
const OUTAGE_SECONDS: f64 = 0.7;

#[derive(Clone, Copy, Debug)]
pub struct Slots {
    pub count: u32,
    /// The client's setting that accounts for the count, if one does.
    pub setting: Option<&'static str>,
}

/// The size of the mount's calls, if it is below the 1 MiB that Linux asks for.
pub fn small_calls(report: &Report) -> Option<u64> {
    // A session's headers can take a little off the size.
    report.mount.as_ref()?.call_bytes().filter(|bytes| (1..=MIB / 2).contains(bytes))
}

/// The options that make `stat` ask the server each time.
pub fn uncached_attributes(report: &Report) -> Option<Vec<String>> {
    let options = &report.mount.as_ref().filter(|mount| mount.is_nfs())?.options;
    let is_cause = |(name, value): &(&String, &String)| {
        matches!(
            (name.as_str(), value.as_str()),
            ("acregmax" | "acdirmax", "0") | ("lookupcache", "none")
        )
    };
    let causes: Vec<_> =
        options.iter().filter(is_cause).map(|(name, value)| format!("{name}={value}")).collect();
    (!causes.is_empty()).then_some(causes)
}

pub fn small_read_ahead(report: &Report) -> Option<u64> {
    let mount = report.mount.as_ref().filter(|mount| mount.is_nfs())?;
    mount.read_ahead_bytes.filter(|bytes| *bytes < AMPLE_READ_AHEAD_BYTES / 4)
}

/// A cap on the calls in flight: one that is set, or one that shows in a long queue behind few.
pub fn few_slots(report: &Report) -> Option<Slots> {
    let setting = report.mount.as_ref()?.slots_setting()?;
    let (in_flight, waiting) = (report.counters.calls_in_flight?, report.counters.calls_waiting?);
    let connections = report.mount.as_ref()?.connections.filter(|_| setting.starts_with("sunrpc"));
    let set = report
        .client()?
        .number(setting)
        .map(|slots| slots as f64 * f64::from(connections.unwrap_or(1)));
    match set {
        // The setting counts only if this mount was made under it.
        Some(slots) if slots < FEW_SLOTS && in_flight < slots * 1.5 + 0.5 => {
            Some(Slots { count: (slots as u32).max(1), setting: Some(setting) })
        }
        _ if in_flight < FEW_SLOTS / 2.0 && waiting > 8.0 * in_flight.max(4.0) => {
            Some(Slots { count: (in_flight.ceil() as u32).max(1), setting: None })
        }
        _ => None,
    }
}

/// The kernel server's threads, if they were all busy for much of the time.
pub fn busy_threads(report: &Report) -> Option<u32> {
    let threads = u32::try_from(report.server()?.number("nfsd.threads")?).ok()?;
    let is_nfs = report.mount.as_ref().is_none_or(|mount| mount.is_nfs());
    // The time includes the pauses between passes, when every thread is idle.
    let least_share = if threads < DEFAULT_THREADS { 0.1 } else { 0.5 };
    (is_nfs && threads > 0 && report.counters.server_threads_busy? >= least_share)
        .then_some(threads)
}

pub fn outage_seconds(report: &Report) -> Option<f64> {
    report.counters.steadiness?.longest_silence_seconds.filter(|time| *time >= OUTAGE_SECONDS)
}
