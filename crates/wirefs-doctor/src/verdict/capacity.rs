//! A disk or a link that holds the rest back, and figures that say nothing of either.

use super::network::WORTHWHILE_WITHIN_HOST;
use super::{commands, network, usage};
use crate::report::{Change, Direction, Finding, Layer, Report, Severity, Transport};
use crate::units::{percent, rate};

/// A layer is a limit only if the rest could go this many times as fast without it.
const WORTHWHILE: f64 = 2.0;
/// The target is up against a layer when it reaches this share of it.
const CLOSE: f64 = 0.5;
/// With no agent, a healthy server's writes are seldom this far behind reads from its memory.
const WRITES_FAR_BEHIND: f64 = 3.5;

pub fn is_limited(report: &Report) -> bool {
    slow_disk(report).is_some() || slow_link(report).is_some() || network::has_trouble(report)
}

/// The best that the target does: its mount, or our client where there is none.
fn achieved(report: &Report, direction: Direction) -> Option<f64> {
    report.rate(Layer::Mount, direction).or_else(|| report.rate(Layer::Nfs, direction))
}

/// What the target reads at when the server needs no disk.
fn without_disk(report: &Report) -> Option<f64> {
    let measured = report.experiment(Change::ServerCache).map(|experiment| experiment.after.rate());
    let direct = |layer| {
        let rungs =
            report.rungs.iter().filter(|rung| rung.layer == layer && rung.imported.is_none());
        let first = rungs.filter_map(|rung| rung.read.as_ref()).next()?;
        first.cached.then_some(first.bytes_per_second)
    };
    measured.or_else(|| [Layer::Mount, Layer::Nfs].into_iter().filter_map(direct).reduce(f64::max))
}

pub fn slow_disk(report: &Report) -> Option<Finding> {
    let free = without_disk(report).filter(|_| usage::storage_stalls(report).is_none())?;
    let Some(disk_reads) = report.rate(Layer::Disk, Direction::Read) else {
        return slow_commits(report, free);
    };
    let slow = Direction::BOTH.into_iter().filter_map(|direction| {
        let disk = report.rate(Layer::Disk, direction)?;
        let (rung, figure) =
            [Layer::Mount, Layer::Nfs].into_iter().find_map(|l| report.best(l, direction, None))?;
        let is_held = !figure.cached && figure.bytes_per_second * WORTHWHILE.sqrt() <= free;
        // Far below the disk's speed, the disk is not what holds it.
        let is_near = figure.bytes_per_second >= disk * CLOSE;
        let path = report.rate(Layer::Rpc, direction).map_or(free, |rpc| rpc.max(free));
        (is_held && is_near && disk * WORTHWHILE <= path)
            .then_some((direction, disk, rung.layer, figure))
    });
    let slow: Vec<_> = slow.collect();
    let slowest = slow.iter().map(|(_, disk, ..)| *disk).reduce(f64::min)?;
    let evidence = slow.iter().map(|(direction, disk, layer, figure)| {
        let (kind, layer, got) = (direction.plural(), layer.name(), rate(figure.bytes_per_second));
        format!("On the server, {kind} reach {}; through {layer} they reach {got}.", rate(*disk))
    });
    let experiment =
        report.experiment(Change::ServerCache).filter(|_| disk_reads * WORTHWHILE <= free);
    let memory = format!("From the server's memory, the same path carries {}.", rate(free));
    let finding = Finding::new("slow-disk", Severity::Limit, "The server's storage is the limit.")
        .because(evidence.chain(experiment.is_none().then_some(memory)));
    Some(faster_storage(finding.gaining(free / slowest).tested_by(experiment)))
}

/// Without an agent, the disk shows only in writes, which the server must make stable.
fn slow_commits(report: &Report, free: f64) -> Option<Finding> {
    let writes = [Layer::Mount, Layer::Nfs].map(|layer| report.rate(layer, Direction::Write));
    let writes = writes.into_iter().flatten().reduce(f64::max)?;
    let waiting = report.counters.commit_share.filter(|share| *share >= CLOSE);
    let lag = if waiting.is_some() { WORTHWHILE } else { WRITES_FAR_BEHIND };
    let title = "The server's storage seems to be the limit for writes.";
    let is_nfs = waiting.is_some() || report.rate(Layer::Nfs, Direction::Write).is_some();
    (is_nfs && writes * lag <= free && !network::has_trouble(report)).then(|| {
        let finding = Finding::new("slow-disk", Severity::Limit, title)
            .because([format!(
                "Writes reach {} at best, and reads from the server's memory {}.",
                rate(writes),
                rate(free)
            )])
            .because(waiting.map(|share| {
                format!("A buffered write spent {} of its time waiting for COMMIT.", percent(share))
            }));
        faster_storage(finding.gaining(free / writes))
    })
}

fn faster_storage(finding: Finding) -> Finding {
    let remedy = "No NFS setting passes that speed: it takes faster disks, or more of them. To see which is \
                  busy, run this on the server under load:";
    finding.fixed_by(remedy, vec!["iostat -xm 2".into()])
}

/// The disk is fast enough and so is the path, but the server does not get the two together.
pub fn disk_underused(report: &Report) -> Option<Finding> {
    let experiment = report.experiment(Change::ServerCache).filter(|e| e.is_confirmed())?;
    let disk = report.rate(Layer::Disk, Direction::Read)?;
    let gain = disk.min(experiment.after.rate()) / experiment.before.rate();
    let title = "The server reads its storage far below the storage's speed.";
    (gain >= WORTHWHILE).then(|| {
        Finding::new("disk-underused", Severity::Advice, title)
            .because([format!("On the server, the same reads reach {}.", rate(disk))])
            .tested_by(Some(experiment))
            .gaining(gain)
            .fixed_by(
                "Calls that arrive out of order defeat a server's read-ahead. On the server, with \
                 DEVICE set to the export's block device, give it more:",
                vec!["blockdev --setra 32768 \"$DEVICE\"".into()],
            )
    })
}

pub fn slow_link(report: &Report) -> Option<Finding> {
    let finding = below_its_rate(report)
        .or_else(|| narrow(report))
        .filter(|_| !network::has_trouble(report))?;
    let interface = report.client()?.ports_that_matter().find_map(|port| port.interface.as_deref());
    let remedy = "Look for shaping or a slow hop on the way, starting with these. If the \
                  link is as it should be, only a faster or nearer one helps:";
    Some(finding.fixed_by(remedy, commands::inspect_link(interface)))
}

/// Bare streams get only a small part of what the ports are rated for, and hold the target back.
fn below_its_rate(report: &Report) -> Option<Finding> {
    let (direction, link, wire) = Direction::BOTH.into_iter().find_map(|direction| {
        let link = report.rate(Layer::Link, direction)?;
        let (rung, wire) = report.best(Layer::Wire, direction, report.transport())?;
        // Four TCP streams cannot fill a fast link, for want of cores and not of link.
        let path =
            report.experiment(Change::Path).filter(|_| rung.transport == Some(Transport::Tcp));
        let is_the_path = path.is_none_or(|path| path.gain() >= WORTHWHILE_WITHIN_HOST);
        let wire = wire.bytes_per_second;
        let is_felt = achieved(report, direction).is_none_or(|got| got >= wire * CLOSE);
        (wire * WORTHWHILE <= link && is_the_path && is_felt).then_some((direction, link, wire))
    })?;
    let title = "The network carries far less than its ports are rated for.";
    let evidence = format!("Bare {} reach {} of {}.", direction.plural(), rate(wire), rate(link));
    let finding = Finding::new("slow-link", Severity::Limit, title).because([evidence]);
    Some(finding.tested_by(report.experiment(Change::Path)).gaining(link / wire))
}

/// The target fills the wire, and both the hosts and the storage could do far more.
fn narrow(report: &Report) -> Option<Finding> {
    let path = report.experiment(Change::Path).filter(|path| path.least_gain() >= WORTHWHILE)?;
    let (wire, got) = (path.before.rate(), achieved(report, Direction::Read)?);
    let disk = report.rate(Layer::Disk, Direction::Read);
    let storage_gain = disk.map_or(f64::INFINITY, |disk| disk / wire);
    let is_limit =
        got >= wire * CLOSE && path.gain() >= WORTHWHILE_WITHIN_HOST && storage_gain >= WORTHWHILE;
    is_limit.then(|| {
        Finding::new("slow-link", Severity::Limit, "The network is the limit.")
            .because([format!("The target reads at {} of the wire's speed.", percent(got / wire))])
            .because(disk.map(|disk| format!("The server's storage reads at {}.", rate(disk))))
            .tested_by(Some(path))
            .gaining(path.gain().min(storage_gain))
    })
}

pub fn cached_result(report: &Report) -> Option<Finding> {
    let cached = |imported: bool| {
        let rungs = report.rungs.iter().filter(move |rung| rung.imported.is_some() == imported);
        rungs.filter(|rung| [&rung.read, &rung.write].into_iter().flatten().any(|f| f.cached))
    };
    let title = "Figures marked * may have come from a cache, and say nothing of the disks.";
    let mut finding = Finding::new("cached-result", Severity::Note, title);
    let names: Vec<_> = cached(true).map(|rung| rung.label()).collect();
    if !names.is_empty() {
        finding = finding
            .because([format!("Neither direct nor synced: {}.", names.join(", "))])
            .fixed_by("Run fio again with direct=1.", Vec::new());
    }
    if cached(false).next().is_some() {
        let why = "The doctor reads files that it has just written, and no agent sees them, to \
                   drop them from the server's memory.";
        let remedy = "Start `wirefs agent` on the server, with --scratch set to the server's own \
                      path of the target, or to a folder above it.";
        finding = finding.because([why.into()]).fixed_by(remedy, Vec::new());
    }
    (!finding.evidence.is_empty()).then_some(finding)
}
