//! Settings of the client, the mount and the server that cost speed.
//!
//! One that is below its default is a fault, unless slow hardware hides its cost. One that is at
//! its default is at most advice, and only where an experiment shows a large gain.

use super::suspects::{self, AMPLE_READ_AHEAD_BYTES, DEFAULT_READ_AHEAD_BYTES, DEFAULT_THREADS};
use super::{capacity, commands};
use crate::report::{Basis, Change, Direction, Finding, Layer, Remount, Report, Severity};
use crate::units::{KIB, MIB, count, percent, size};

/// The gain that makes a default setting worth a finding.
const LARGE_GAIN: f64 = 2.0;

/// Grades a setting that is below its default.
fn lowered(report: &Report, mut finding: Finding) -> Finding {
    if finding.basis == Basis::Inferred && capacity::is_limited(report) {
        finding.severity = Severity::Advice;
    }
    finding
}

/// Grades a setting that is at its default or above.
fn usual(finding: Finding) -> Option<Finding> {
    (finding.gain? >= LARGE_GAIN).then_some(Finding { severity: Severity::Advice, ..finding })
}

pub fn small_io_size(report: &Report) -> Option<Finding> {
    let (mount, bytes) = (report.mount.as_ref()?, suspects::small_calls(report)?);
    let title = format!("The mount moves only {} in each call.", size(bytes));
    let (rsize, wsize) = (mount.number("rsize")?, mount.number("wsize")?);
    let mut finding = Finding::new("small-io-size", Severity::Fault, title)
        .because([format!("It has rsize={rsize} and wsize={wsize}; Linux can use {MIB}.")])
        .tested_by(report.experiment(Change::CallSize));
    // Larger calls cannot take the mount past its disk or its wire.
    let headroom = |direction| {
        let ceilings = [Layer::Wire, Layer::Disk].map(|layer| report.rate(layer, direction));
        Some(
            ceilings.into_iter().flatten().reduce(f64::min)?
                / report.rate(Layer::Mount, direction)?,
        )
    };
    let headroom = Direction::BOTH.into_iter().filter_map(headroom).reduce(f64::max);
    if let Some((gain, headroom)) = finding.gain.zip(headroom) {
        finding = finding.gaining(gain.min(headroom).max(1.0));
    }
    // Many servers stop at 128 or 256 KiB, and lose little by it.
    if bytes >= 128 * KIB && finding.gain.is_none_or(|gain| gain < 1.3) {
        finding.severity = Severity::Advice;
    }
    let finding = finding.remounting(Remount::setting(&[("rsize", MIB), ("wsize", MIB)]));
    let server_bytes = report.server().and_then(|server| server.number("nfsd.max_block_size"));
    let finding = match server_bytes.filter(|most| *most <= bytes) {
        None => finding.fixed_by("Mount again with larger calls:", Vec::new()),
        Some(most) => {
            finding.because([format!("The server's max_block_size is {most}.")]).fixed_by(
                "On the server, raise the limit while nfsd is stopped. Then mount again:",
                commands::raise_block_size(),
            )
        }
    };
    Some(lowered(report, finding))
}

pub fn few_slots(report: &Report) -> Option<Finding> {
    let (mount, slots) = (report.mount.as_ref()?, suspects::few_slots(report)?);
    let (in_flight, waiting) = (report.counters.calls_in_flight?, report.counters.calls_waiting?);
    let title = format!("The mount keeps at most {} in flight.", count(slots.count, "call"));
    let setting = mount.slots_setting()?;
    let cause = match (slots.setting, report.client()?.number(setting)) {
        (Some(_), Some(value)) => format!("{setting} is {value}."),
        _ => format!("{setting} was lower when it was mounted, or the server grants few slots."),
    };
    let counted = format!(
        "Under many small reads, {in_flight:.1} calls were at the server and {waiting:.0} waited \
         in the client."
    );
    let finding = Finding::new("few-slots", Severity::Fault, title)
        .because([counted, cause])
        .tested_by(report.experiment(Change::CallsInFlight))
        .fixed_by(
            "Raise it, and unmount every mount of this server before mounting again:",
            commands::raise_slots(setting),
        )
        .remounting(Remount::default());
    // A client that is short of CPU also has a queue, so counters alone do not convict.
    (slots.setting.is_some() || finding.basis == Basis::Measured).then(|| lowered(report, finding))
}

pub fn few_server_threads(report: &Report) -> Option<Finding> {
    let threads = suspects::busy_threads(report)?;
    let busy = percent(report.counters.server_threads_busy?);
    let cores = report.server()?.number("cpu.cores").unwrap_or(0);
    let enough = cores.max(u64::from(threads) * 4).clamp(32, 1024);
    let title = format!("The server runs only {}.", count(threads, "nfsd thread"));
    let mut finding = Finding::new("few-server-threads", Severity::Fault, title)
        .because([format!("Under direct reads, none was idle for {busy} of the time.")])
        .tested_by(report.experiment(Change::DiskDepth))
        .fixed_by(
            "On the server, start more, now and from now on:",
            commands::raise_threads(enough),
        );
    // More reads at the disk can gain no more than leaving the disk out does.
    let without_disk = report.experiment(Change::ServerCache).map(|experiment| experiment.gain());
    if let Some((gain, most)) = finding.gain.zip(without_disk) {
        finding = finding.gaining(gain.min(most).max(1.0));
    }
    match threads {
        ..DEFAULT_THREADS => Some(lowered(report, finding)),
        _ => without_disk.and(usual(finding)),
    }
}

pub fn small_read_ahead(report: &Report) -> Option<Finding> {
    let (mount, bytes) = (report.mount.as_ref()?, suspects::small_read_ahead(report)?);
    let title = format!("The mount reads only {} ahead.", size(bytes));
    let finding = Finding::new("small-read-ahead", Severity::Fault, title)
        .because([format!("Its read_ahead_kb is {}.", bytes / KIB)])
        .tested_by(report.experiment(Change::ReadAhead))
        .fixed_by(
            "Raise it. nfsrahead(5) or a udev rule keeps it across mounts:",
            vec![commands::set_read_ahead(mount, AMPLE_READ_AHEAD_BYTES)],
        );
    match bytes {
        ..DEFAULT_READ_AHEAD_BYTES => Some(lowered(report, finding)),
        _ => usual(finding),
    }
}

pub fn sync_mount(report: &Report) -> Option<Finding> {
    let mount = report.mount.as_ref().filter(|mount| mount.has("sync"))?;
    let option = if mount.has("noac") { "noac, which implies sync" } else { "sync" };
    let title = "Every write waits until it is on the server's disk.";
    let finding = Finding::new("sync-mount", Severity::Fault, title)
        .because([format!("The mount has the option {option}.")])
        .tested_by(report.experiment(Change::WriteBehind))
        .fixed_by("Unless programs rely on that, mount without it. fsync still waits:", Vec::new())
        .because(
            report
                .experiment(Change::AttributeCache)
                .filter(|_| mount.has("noac"))
                .map(|it| it.describe()),
        )
        .remounting(Remount::without(&["sync", "noac"]));
    Some(lowered(report, finding))
}

pub fn no_attribute_cache(report: &Report) -> Option<Finding> {
    let (mount, causes) = (report.mount.as_ref()?, suspects::uncached_attributes(report)?);
    // `noac` is the finding `sync-mount`.
    if mount.has("noac") && !mount.has("lookupcache") {
        return None;
    }
    let finding = Finding::new(
        "no-attribute-cache",
        Severity::Fault,
        "Every stat and every look-up asks the server.",
    )
    .because([format!("The mount has {}.", causes.join(", "))])
    .tested_by(report.experiment(Change::AttributeCache))
    .fixed_by(
        "Unless programs must see other hosts' changes at once, mount with the caches:",
        Vec::new(),
    );
    Some(finding.remounting(Remount::without(&[
        "acregmin",
        "acregmax",
        "acdirmin",
        "acdirmax",
        "lookupcache",
    ])))
}
