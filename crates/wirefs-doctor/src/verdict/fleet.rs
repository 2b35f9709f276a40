//! Each client and each server against its peers.

use std::collections::{BTreeMap, BTreeSet};

use super::network;
use crate::report::{Direction, Finding, FleetNode, Layer, Report, Rung, Severity};
use crate::units::{count, median, millis, percent, rate};

/// With less than this of its peers' median, one is the odd one out.
const ODD_SHARE: f64 = 0.6;
const ODD_ROUND_TRIP: f64 = 3.0;
/// How many odd nodes get a finding each. The table has them all.
const MOST_NAMED: usize = 10;

pub fn summary(nodes: &[FleetNode]) -> Option<String> {
    let [read, write] = Direction::BOTH
        .map(|direction| rate(nodes.iter().filter_map(|it| it.rate(direction)).sum()));
    let clients = count(nodes.iter().filter(|node| !node.read.is_empty()).count() as u64, "client");
    (!nodes.is_empty()).then(|| format!("Together, {clients} read at {read} and write at {write}."))
}

/// The share of its peers' median that `own` has, and that in words, if it is odd.
fn lag(what: &str, own: Option<f64>, peers: impl Iterator<Item = f64>) -> Option<(f64, String)> {
    let (own, usual) = (own?, median(peers));
    let share = own / usual;
    (share < ODD_SHARE).then(|| {
        (
            share,
            format!(
                "Its {what} reach {}, which is {} of its peers' {}.",
                rate(own),
                percent(share),
                rate(usual)
            ),
        )
    })
}

fn odd_one(id: &str, name: &str, lags: impl Iterator<Item = (f64, String)>) -> Option<Finding> {
    let (shares, evidence): (Vec<f64>, Vec<_>) = lags.unzip();
    let finding = Finding::new(id, Severity::Fault, format!("{name} is slower than its peers."));
    Some(finding.because(evidence).gaining(1.0 / shares.into_iter().reduce(f64::min)?))
}

/// The settings in which it differs from most of its peers.
fn differences(own: &BTreeMap<String, String>, peers: &[&BTreeMap<String, String>]) -> Vec<String> {
    let names: BTreeSet<_> = peers.iter().chain([&own]).flat_map(|it| it.keys()).collect();
    let difference = |name: &String| {
        let mut votes = BTreeMap::<_, usize>::new();
        peers.iter().for_each(|peer| *votes.entry(peer.get(name)).or_default() += 1);
        let (usual, _) = votes.into_iter().find(|(_, votes)| votes * 2 > peers.len())?;
        let [own_text, usual_text] =
            [own.get(name), usual].map(|it| it.map_or("unset", String::as_str));
        (usual != own.get(name))
            .then(|| format!("Its {name} is {own_text}, and theirs {usual_text}."))
    };
    names.into_iter().filter_map(difference).collect()
}

fn odd_node(report: &Report, node: &FleetNode, peers: &[&FleetNode]) -> Option<Finding> {
    let lags = Direction::BOTH.into_iter().filter_map(|direction| {
        lag(
            direction.plural(),
            node.rate(direction),
            peers.iter().filter_map(|it| it.rate(direction)),
        )
    });
    let finding = odd_one("odd-node", &node.name, lags)?;
    let usual = median(peers.iter().filter_map(|peer| peer.round_trip_seconds));
    let far = node.round_trip_seconds.filter(|own| *own > usual * ODD_ROUND_TRIP + 1e-3);
    let settings =
        differences(&node.settings, &peers.iter().map(|peer| &peer.settings).collect::<Vec<_>>());
    let remedy = match settings.is_empty() {
        true => "Its settings are its peers', so look at its link. Run the doctor there alone:",
        false => {
            "Make its settings the same as its peers'. If that does not help, run the doctor there alone:"
        }
    };
    let command = format!(
        "wirefs doctor {}",
        super::commands::quote(report.target.as_deref().unwrap_or("."))
    );
    Some(
        finding
            .because(far.map(|own| {
                format!("Its round trip takes {}, and theirs {}.", millis(own), millis(usual))
            }))
            .because(network::loss("It", node.segments))
            .because(settings)
            .fixed_by(remedy, vec![command]),
    )
}

pub fn findings(report: &Report) -> Vec<Finding> {
    let mut by_server = BTreeMap::<_, Vec<&FleetNode>>::new();
    report.fleet.iter().for_each(|node| by_server.entry(&node.server).or_default().push(node));
    // Where each client has an address of its own for the server, all are peers.
    if by_server.values().any(|nodes| nodes.len() < 2) {
        by_server = [(&None, report.fleet.iter().collect())].into();
    }
    let mut findings = Vec::new();
    for (server, nodes) in &by_server {
        let odd = nodes.iter().filter_map(|node| {
            let peers = nodes.iter().copied().filter(|peer| !std::ptr::eq(*peer, *node));
            odd_node(report, node, &peers.collect::<Vec<_>>())
        });
        findings.extend(odd.take(MOST_NAMED));
        let lags = Direction::BOTH.into_iter().filter_map(|direction| {
            let sum = |nodes: &Vec<&FleetNode>| {
                nodes.iter().filter_map(|it| it.rate(direction)).sum::<f64>()
            };
            let typical = |nodes: &Vec<&FleetNode>| sum(nodes) / nodes.len() as f64;
            let others =
                || by_server.iter().filter(|(other, _)| *other != server).map(|(_, it)| it);
            // A server with few clients may only be short of load.
            lag("", Some(typical(nodes)), others().map(typical))?;
            lag(direction.plural(), Some(sum(nodes)), others().map(sum))
        });
        findings.extend(
            odd_one("odd-server", server.as_deref().unwrap_or_default(), lags).map(check_server),
        );
    }
    let failures = report.fleet.iter().filter_map(|node| {
        let name = if node.name.is_empty() { "One doctor" } else { &node.name };
        Some(format!("{name}: {}.", node.failure.as_ref()?))
    });
    let missing =
        Finding::new("missing-node", Severity::Fault, "Not every doctor of the fleet finished.")
            .because(failures.take(MOST_NAMED));
    let remedy = "Check that each has the target mounted, and may write there.";
    findings.extend((!missing.evidence.is_empty()).then(|| missing.fixed_by(remedy, Vec::new())));
    findings.extend(odd_agents(report));
    findings
}

fn check_server(finding: Finding) -> Finding {
    finding.fixed_by("Compare its link, its storage and its settings with the others'.", Vec::new())
}

/// The servers that one doctor has measured through their agents.
fn odd_agents(report: &Report) -> Vec<Finding> {
    let mut names: Vec<&String> = Vec::new();
    for name in report.rungs.iter().filter_map(|rung| rung.peer.as_ref()) {
        names.extend((!names.contains(&name)).then_some(name));
    }
    let odd = |(index, name): (usize, &&String)| {
        let own = report
            .rungs
            .iter()
            .filter(|rung| rung.peer.as_ref() == Some(*name) && rung.layer != Layer::Rpc);
        let lags = own
            .flat_map(|rung| Direction::BOTH.map(|direction| (rung, direction)))
            .filter_map(|(rung, direction)| {
                let speed = |rung: &Rung| Some(rung.figure(direction)?.bytes_per_second);
                let is_peer = |it: &&Rung| {
                    (it.layer, it.transport) == (rung.layer, rung.transport)
                        && it.peer.is_some()
                        && it.peer != rung.peer
                };
                let what = format!("{} {}", rung.layer.name(), direction.plural());
                lag(&what, speed(rung), report.rungs.iter().filter(is_peer).filter_map(speed))
            });
        let finding = odd_one("odd-server", name, lags)?;
        let mut settings: Vec<_> = report
            .hosts
            .iter()
            .skip(1)
            .map(|host| host.all_settings().collect::<BTreeMap<_, _>>())
            .collect();
        let own = (settings.len() == names.len()).then(|| settings.remove(index));
        let differing = own.map(|own| differences(&own, &settings.iter().collect::<Vec<_>>()));
        Some(check_server(finding.because(differing.unwrap_or_default())))
    };
    names.iter().enumerate().filter_map(odd).collect()
}
