//! Makes the findings' remedies agree with each other, and with the layers below.

use super::commands;
use super::suspects::{AMPLE_READ_AHEAD_BYTES, DEFAULT_READ_AHEAD_BYTES};
use crate::report::{
    Basis, Direction, Finding, Layer, Mount, Remount, Report, Severity, mount_variant,
};

/// Advice that the layers below leave less than this to gain is dropped.
const WORTH_SAYING: f64 = 1.3;
/// A cached `stat` costs next to nothing, and what else a program does soon outweighs it.
const MOST_FROM_CACHED_STAT: f64 = 10.0;

/// An experiment reads from the server's memory, but the user's reads end at the disk and the wire.
pub fn cap_gains(report: &Report, findings: &mut Vec<Finding>) {
    findings.retain_mut(|finding| {
        let Some(most) = headroom(report, finding).filter(|most| finding.gain > Some(*most)) else {
            return true;
        };
        *finding = finding.clone().gaining(most.max(1.0));
        finding.severity != Severity::Advice || most >= WORTH_SAYING
    });
}

fn headroom(report: &Report, finding: &Finding) -> Option<f64> {
    let best = || {
        [Layer::Mount, Layer::Nfs]
            .into_iter()
            .find_map(|it| report.best(it, Direction::Read, report.transport()))
    };
    let (figure, below): (_, &[_]) = match finding.id.as_str() {
        "small-read-ahead" => {
            let buffered = report.rungs.iter().find(|rung| rung.variant == mount_variant(false, 1));
            (buffered?.read.as_ref()?, &[Layer::Wire, Layer::Disk])
        }
        "single-connection" | "saturated-core" => (best()?.1, &[Layer::Wire, Layer::Disk]),
        "rdma-unused" => (best()?.1, &[Layer::Disk]),
        "no-attribute-cache" => return Some(MOST_FROM_CACHED_STAT),
        _ => return None,
    };
    let ceiling =
        below.iter().filter_map(|layer| report.rate(*layer, Direction::Read)).reduce(f64::min)?;
    Some(ceiling / figure.bytes_per_second).filter(|most| most.is_finite())
}

/// Gives every finding that needs a new mount the same line, so that none undoes another, and
/// returns that line. A change that is only worth a try is left to its own finding.
pub fn mount_once(mount: &Mount, findings: &mut [Finding]) -> Vec<String> {
    let is_sure = |it: &&Finding| {
        it.severity == Severity::Fault
            || it.severity == Severity::Advice && it.basis == Basis::Measured
    };
    let changes: Vec<_> =
        findings.iter().filter(is_sure).filter_map(|it| it.remount.clone()).collect();
    let all = changes.iter().fold(Remount::default(), Remount::and);
    // A new mount starts with the default read-ahead.
    let read_ahead = match findings.iter().any(|finding| finding.id == "small-read-ahead") {
        true => Some(AMPLE_READ_AHEAD_BYTES),
        false => mount
            .read_ahead_bytes
            .filter(|bytes| mount.is_nfs() && *bytes > DEFAULT_READ_AHEAD_BYTES),
    };
    let line = |change: &Remount| {
        let read_ahead = read_ahead.map(|bytes| commands::set_read_ahead(mount, bytes));
        commands::remount(mount, change).into_iter().chain(read_ahead).collect::<Vec<_>>()
    };
    for finding in findings {
        finding.commands.extend(finding.remount.iter().flat_map(|own| line(&all.clone().and(own))));
    }
    if changes.is_empty() { Vec::new() } else { line(&all) }
}
