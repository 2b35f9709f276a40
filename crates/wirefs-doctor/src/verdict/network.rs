//! A network that drops out, loses packets, takes only small ones, or is long.

use super::{commands, kernel, suspects};
use crate::report::{Change, Finding, Report, Segments, Severity};
use crate::units::millis;

/// Within one site a round trip takes a small part of this.
const DISTANT_SECONDS: f64 = 0.003;
/// TCP finds a full link by losing far less than this share.
const LOSSY_SHARE: f64 = 0.005;
/// Fewer could be chance, or another program's.
const LEAST_RESENT: u64 = 20;
/// Tunnels take less than 100 bytes off Ethernet's 1500.
const LEAST_USUAL_MTU: u32 = 1400;
/// Two sockets on one host do far less work than two hosts do, so only such a lead counts.
pub const WORTHWHILE_WITHIN_HOST: f64 = 4.0;

/// Each holds bare streams back, and says more than that the link is slow.
pub fn has_trouble(report: &Report) -> bool {
    let rules = [packet_loss, high_latency, small_packets, kernel::small_tcp_buffers];
    rules.iter().any(|rule| rule(report).is_some())
}

pub fn outages(report: &Report) -> Option<Finding> {
    let seconds = suspects::outage_seconds(report)?;
    let evidence = format!("For {seconds:.1} s or more, the server answered no TCP handshake.");
    let remedy = "Look for a port that flaps, at both ends and on the switches:";
    let commands = vec!["dmesg | grep -i link".into(), "ip -s -s link".into()];
    let finding = Finding::new("network-outages", Severity::Fault, "The network drops out.");
    Some(finding.because([evidence]).fixed_by(remedy, commands))
}

pub fn small_packets(report: &Report) -> Option<Finding> {
    let mtu = report.counters.path_mtu.filter(|mtu| *mtu < LEAST_USUAL_MTU)?;
    // A run that had no time for the experiment has not cleared the path.
    let path = report.experiment(Change::Path);
    path.is_none_or(|it| it.gain() >= WORTHWHILE_WITHIN_HOST).then_some(())?;
    let remedy = "Look for a lowered MTU or a tunnel on the way, and for offloads that are off:";
    let commands = vec!["ip -d link".into(), "ip route show table all | grep mtu".into()];
    Some(
        Finding::new(
            "small-mtu",
            Severity::Fault,
            "The path to the server takes only small packets.",
        )
        .because([format!("Its MTU is {mtu}.")])
        .because(path.map(|it| it.describe()))
        .fixed_by(remedy, commands),
    )
}

pub fn loss(host: &str, segments: Option<Segments>) -> Option<String> {
    let segments =
        segments.filter(|it| it.resent >= LEAST_RESENT && it.resent_share() >= LOSSY_SHARE)?;
    let Segments { sent, resent } = segments;
    Some(format!(
        "{host} sent {resent} of {sent} TCP segments again ({:.1}%).",
        segments.resent_share() * 100.0
    ))
}

pub fn packet_loss(report: &Report) -> Option<Finding> {
    let counters = &report.counters;
    let evidence = [
        loss("The client", counters.client_segments),
        loss("The server", counters.server_segments),
    ];
    let finding = Finding::new("packet-loss", Severity::Fault, "The network loses packets.")
        .because(evidence.into_iter().flatten());
    let interface = report
        .client()
        .and_then(|client| client.ports_that_matter().find_map(|port| port.interface.as_deref()));
    let mut commands = commands::inspect_link(interface);
    commands.push("ip -s link".into());
    let remedy = "Look for a bad cable, a policer or a full queue on the way, at both ends and on the switches:";
    (!finding.evidence.is_empty()).then(|| finding.fixed_by(remedy, commands))
}

pub fn high_latency(report: &Report) -> Option<Finding> {
    let seconds = report.counters.round_trip_seconds.filter(|time| *time >= DISTANT_SECONDS)?;
    let evidence = format!(
        "A round trip takes {}, so a program that waits for each call makes at most {:.0} a second.",
        millis(seconds),
        1.0 / seconds
    );
    let remedy = "Keep more in flight: more files at once, more read-ahead, and larger TCP windows at both ends. \
                  Nothing but a shorter path helps a program that waits for each call.";
    let windows =
        ["rmem", "wmem"].map(|way| format!("sysctl -w net.ipv4.tcp_{way}='4096 131072 134217728'"));
    let finding = Finding::new("high-latency", Severity::Limit, "The server is far away.");
    let finding = finding
        .because([evidence])
        .because(report.experiment(Change::Path).map(|it| it.describe()));
    Some(finding.fixed_by(remedy, windows.into()))
}
