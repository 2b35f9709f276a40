//! The verdict: pure functions from a report's measurements to its shares, findings and summary.

mod capacity;
pub mod commands;
mod hardware;
mod ladder;
mod parallel;
mod settings;
pub mod suspects;

use crate::report::{Finding, Layer, Report};

/// Replaces everything in `report` that is a conclusion.
pub fn judge(report: &mut Report) {
    report.rungs.sort_by_key(|rung| rung.layer);
    ladder::share_out(report);
    let rules: [fn(&Report) -> Option<Finding>; 13] = [
        settings::small_io_size,
        settings::few_slots,
        settings::few_server_threads,
        settings::small_read_ahead,
        settings::sync_mount,
        capacity::slow_disk,
        capacity::slow_link,
        capacity::disk_underused,
        capacity::cached_result,
        parallel::single_connection,
        parallel::single_stream,
        parallel::saturated_core,
        parallel::rdma_unused,
    ];
    let mut findings: Vec<Finding> = rules.iter().filter_map(|rule| rule(report)).collect();
    findings.extend(hardware::findings(report));
    let gain = |finding: &Finding| finding.gain.unwrap_or(1.0);
    findings.sort_by(|a, b| a.severity.cmp(&b.severity).then(gain(b).total_cmp(&gain(a))));
    report.findings = findings;
    report.verdict = ladder::verdict(report);
    explain(report);
}

/// Adds the notes that follow from what kind of run this was.
fn explain(report: &mut Report) {
    let has_rpc = |imported: bool| {
        report
            .rungs
            .iter()
            .any(|rung| rung.layer == Layer::Rpc && rung.imported.is_some() == imported)
    };
    let (has_own_rpc, has_lnet) = (has_rpc(false), has_rpc(true));
    if has_own_rpc {
        report
            .note("The doctor's rpc rung is ONC RPC, as NFS uses it. It is not LNet.", Vec::new());
    }
    if let Some(mount) =
        report.mount.as_ref().filter(|mount| mount.file_system == "lustre" && !has_lnet)
    {
        let text = "To put LNet on the ladder, load lnet_selftest here and on a server, set SERVER \
                    to the NID of an OSS, and run these. Then add --import lst.txt.";
        report.note(text, commands::lnet_selftest(mount));
    }
}
