//! The verdict: pure functions from a report's measurements to its shares, findings and summary.

mod capacity;
pub mod commands;
mod fleet;
mod hardware;
mod kernel;
mod ladder;
mod losses;
mod network;
mod parallel;
mod remedies;
mod settings;
mod summary;
pub mod suspects;
mod usage;
mod watched;

use crate::report::{Finding, Layer, Report, Verdict};

/// Replaces everything in `report` that is a conclusion.
pub fn judge(report: &mut Report) {
    report.rungs.sort_by_key(|rung| rung.layer);
    ladder::share_out(report);
    let rules: [fn(&Report) -> Option<Finding>; 25] = [
        usage::busy_host,
        usage::storage_stalls,
        network::outages,
        network::small_packets,
        kernel::small_tcp_buffers,
        kernel::cpu_quota,
        kernel::debug_logging,
        kernel::small_dirty_limit,
        network::packet_loss,
        network::high_latency,
        settings::small_io_size,
        settings::few_slots,
        settings::few_server_threads,
        settings::small_read_ahead,
        settings::sync_mount,
        settings::no_attribute_cache,
        capacity::slow_disk,
        capacity::slow_link,
        usage::slow_sync,
        capacity::disk_underused,
        capacity::cached_result,
        parallel::single_connection,
        parallel::single_stream,
        parallel::saturated_core,
        parallel::rdma_unused,
    ];
    let mut findings: Vec<Finding> = rules.iter().filter_map(|rule| rule(report)).collect();
    findings.extend(hardware::findings(report));
    findings.extend(fleet::findings(report));
    findings.extend(watched::findings(report));
    remedies::cap_gains(report, &mut findings);
    findings.extend(losses::unexplained(report, &findings));
    // What colours every other figure comes before what those figures would suggest.
    let gain = |finding: &Finding| match finding.id.as_str() {
        id if losses::COLOURING_ALL.contains(&id) => f64::INFINITY,
        _ => finding.gain.unwrap_or(1.0),
    };
    findings.sort_by(|a, b| a.severity.cmp(&b.severity).then(gain(b).total_cmp(&gain(a))));
    let remount = report.mount.as_ref().map(|mount| remedies::mount_once(mount, &mut findings));
    report.findings = findings;
    report.verdict = Verdict { remount: remount.unwrap_or_default(), ..summary::verdict(report) };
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
