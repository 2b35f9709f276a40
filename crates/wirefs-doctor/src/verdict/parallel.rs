//! Speed that more connections, streams or cores, or another transport, would bring.

use super::commands;
use crate::report::{
    Arm, Basis, Change, Cpu, Direction, Experiment, Finding, Layer, Remount, Report, Severity,
    Transport, mount_variant,
};
use crate::units::{count, percent, rate};

const SATURATED: f64 = 0.9;
/// What two figures of the ladder must differ by, to differ at all.
const DISTINCT: f64 = 1.2;

pub fn single_connection(report: &Report) -> Option<Finding> {
    let experiment = report.experiment(Change::Connections).filter(|e| e.is_confirmed())?;
    let title = "One connection carries all the traffic, and more would be faster.";
    let finding =
        Finding::new("single-connection", Severity::Advice, title).tested_by(Some(experiment));
    let Some(mount) = &report.mount else {
        return Some(finding.fixed_by("Put nconnect=8 in the URL.", Vec::new()));
    };
    let ignored = mount.number("nconnect").filter(|asked| *asked > 1).map(|asked| {
        format!(
            "The mount asked for nconnect={asked} and has one connection. The first mount of a \
             server fixes the number, and NFSv4 over RDMA heeds it only from Linux 6.9."
        )
    });
    let remedy = "Unmount every mount of this server, and mount with more connections:";
    Some(
        finding
            .because(ignored)
            .fixed_by(remedy, Vec::new())
            .remounting(Remount::setting(&[("nconnect", 8)])),
    )
}

/// The ladder samples one buffered stream and many back to back, which makes an experiment.
fn streams(report: &Report, direction: Direction) -> Option<Experiment> {
    let mut rungs = report.rungs.iter().filter(|rung| rung.layer == Layer::Mount);
    let one = rungs.find(|rung| rung.variant == mount_variant(false, 1))?.figure(direction)?;
    let many = rungs.next()?.figure(direction)?;
    let label = |streams: u32| format!("with {}", count(streams, "stream"));
    Some(Experiment {
        change: Change::Streams,
        load: format!("Buffered {}", direction.plural()),
        before: Arm { label: label(1), samples: one.samples.clone() },
        after: Arm { label: label(many.shape?.streams), samples: many.samples.clone() },
    })
}

pub fn single_stream(report: &Report) -> Option<Finding> {
    let mut gains: Vec<_> =
        Direction::BOTH.into_iter().filter_map(|d| streams(report, d)).collect();
    gains.retain(Experiment::is_confirmed);
    gains.sort_by(|a, b| a.gain().total_cmp(&b.gain()));
    let title = "One stream cannot use all of this mount.";
    let finding = Finding::new("single-stream", Severity::Advice, title);
    let finding =
        gains.iter().fold(finding, |finding, experiment| finding.tested_by(Some(experiment)));
    let remedy = "Work on several files, or parts of a file, at once. To find how many:";
    let point = report.target.as_deref().unwrap_or(&report.mount.as_ref()?.point);
    (finding.basis == Basis::Measured)
        .then(|| finding.fixed_by(remedy, vec![commands::more_streams(point)]))
}

pub fn streams_summary(report: &Report) -> Option<String> {
    let parts = Direction::BOTH.into_iter().filter_map(|direction| {
        let experiment = streams(report, direction)?;
        let answer = match experiment.gain() {
            _ if experiment.is_confirmed() => "would help",
            DISTINCT.. => "may help",
            _ => "would not help",
        };
        Some(format!("{answer} {} ({:.1}x)", direction.plural(), experiment.gain()))
    });
    let parts: Vec<_> = parts.collect();
    (!parts.is_empty()).then(|| format!("More streams {}.", parts.join(", and ")))
}

pub fn saturated_core(report: &Report) -> Option<Finding> {
    let hosts = [("client", report.counters.client_cpu), ("server", report.counters.server_cpu)];
    let evidence = hosts.into_iter().filter_map(|(role, cpu)| {
        let Cpu { busiest, mean } =
            cpu.filter(|cpu| cpu.busiest >= SATURATED && cpu.mean <= 0.6)?;
        let (busiest, mean) = (percent(busiest), percent(mean));
        Some(format!(
            "Under direct reads, one core of the {role} was {busiest} busy; the mean was {mean}."
        ))
    });
    let title = "One core is saturated while others are idle.";
    let finding = Finding::new("saturated-core", Severity::Advice, title).because(evidence);
    let remedy = "Spread the load over more connections, and the card's interrupts over more \
                  cores. Under load, these show what the core does:";
    let commands = vec!["mpstat -P ALL 2".into(), "perf top --sort cpu,comm,symbol".into()];
    let spread = report.experiment(Change::Connections);
    (!finding.evidence.is_empty()).then(|| finding.tested_by(spread).fixed_by(remedy, commands))
}

pub fn rdma_unused(report: &Report) -> Option<Finding> {
    let mount = report.mount.as_ref().filter(|mount| mount.is_nfs())?;
    mount.transport().filter(|transport| *transport == Transport::Tcp)?;
    let speeds = |layer, direction| {
        let [tcp, rdma] = Transport::BOTH.map(|transport| {
            let (rung, figure) = report.best(layer, direction, Some(transport))?;
            (rung.transport == Some(transport)).then_some(figure.bytes_per_second)
        });
        Some((direction, tcp?, rdma?))
    };
    let (layer, speeds) = [Layer::Nfs, Layer::Rpc, Layer::Wire].into_iter().find_map(|layer| {
        let both: Vec<_> = Direction::BOTH.into_iter().filter_map(|d| speeds(layer, d)).collect();
        (!both.is_empty()).then_some((layer, both))
    })?;
    let evidence = speeds.iter().map(|(direction, tcp, rdma)| {
        let (layer, kind) = (layer.name(), direction.plural());
        format!(
            "On the {layer} rung, {kind} reach {} over TCP and {} over RDMA.",
            rate(*tcp),
            rate(*rdma)
        )
    });
    // The geometric mean, in which a halving cancels a doubling.
    let gain = speeds
        .iter()
        .map(|(_, tcp, rdma)| rdma / tcp)
        .product::<f64>()
        .powf(1.0 / speeds.len() as f64);
    let (severity, title) = match gain {
        DISTINCT.. => (Severity::Advice, "The mount uses TCP, and RDMA is faster."),
        _ => (Severity::Note, "The mount uses TCP. RDMA works too, but is no faster here."),
    };
    let remedy = match (severity, layer) {
        (Severity::Note, _) => "Stay on TCP. To try RDMA all the same:",
        (_, Layer::Nfs) => "Unmount every mount of this server, and mount over RDMA:",
        _ => "Have the server listen for RDMA (rdma=y in nfs.conf), and mount over it:",
    };
    let basis = if layer == Layer::Nfs { Basis::Measured } else { Basis::Inferred };
    let finding = Finding { basis, ..Finding::new("rdma-unused", severity, title) };
    Some(
        finding
            .because(evidence)
            .gaining(gain)
            .fixed_by(remedy, Vec::new())
            .remounting(commands::over_rdma(mount)),
    )
}
