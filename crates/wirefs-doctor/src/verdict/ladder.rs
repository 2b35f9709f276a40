//! Each rung as a share of the one below, and the layer that loses most.

use super::parallel;
use crate::report::{Direction, Figure, Layer, Report, Rung, Severity, Verdict};
use crate::units::{median, percent};

/// A layer that keeps this share of the one below loses nothing worth naming.
const HEALTHY_SHARE: f64 = 0.8;
/// A layer that keeps less than this is not called well, even if no cause was found.
const GRAVE_SHARE: f64 = 0.25;
/// Above this spread, small differences between figures mean nothing.
const HIGH_NOISE: f64 = 0.15;

pub fn share_out(report: &mut Report) {
    for index in 0..report.rungs.len() {
        for direction in Direction::BOTH {
            let below = below(report, &report.rungs[index], direction);
            if let Some(figure) = report.rungs[index].figure_mut(direction) {
                let share =
                    |(_, rate): (_, f64)| (figure.bytes_per_second / rate * 1e3).round() / 1e3;
                (figure.share, figure.below) = (below.map(share), below.map(|(layer, _)| layer));
            }
        }
    }
}

/// The nearest measured layer under `rung`, and its rate.
///
/// The disk stands beside the network, not on it, so what is above both is held to the slower.
/// Reads that a cache may have served owe nothing to the disk.
fn below(report: &Report, rung: &Rung, direction: Direction) -> Option<(Layer, f64)> {
    let transport = rung.transport.or(report.transport());
    let rate_of = |layer: Layer| {
        let same_peer = report.rungs.iter().find(|other| {
            rung.peer.is_some()
                && (other.layer, other.transport, &other.peer) == (layer, transport, &rung.peer)
        });
        let best = || Some(report.best(layer, direction, transport)?.1);
        let rate =
            same_peer.and_then(|other| other.figure(direction)).or_else(best)?.bytes_per_second;
        (layer < rung.layer && rate > 0.0).then_some((layer, rate))
    };
    let network = || [Layer::Rpc, Layer::Wire, Layer::Link].into_iter().find_map(rate_of);
    let disk = rate_of(Layer::Disk).filter(|_| rung.figure(direction).is_some_and(|f| !f.cached));
    rate_of(Layer::Nfs)
        .or_else(|| network().into_iter().chain(disk).min_by(|a, b| a.1.total_cmp(&b.1)))
}

pub fn verdict(report: &Report) -> Verdict {
    let losses = Direction::BOTH.map(|direction| greatest_loss(report, direction));
    let mut summary = Vec::new();
    for (direction, loss) in Direction::BOTH.into_iter().zip(losses) {
        let Some((rung, Figure { share: Some(share), below: Some(below), .. })) = loss else {
            continue;
        };
        let (kind, share_text) = (direction.plural(), percent(*share));
        summary.push(if *share >= HEALTHY_SHARE {
            format!("For {kind}, every layer keeps at least {share_text} of the one below.")
        } else {
            let (layer, label, below) = (rung.layer.name(), rung.label(), below.name());
            format!("For {kind}, {layer} ({label}) loses most: it has {share_text} of {below}.")
        });
    }
    summary.extend(parallel::streams_summary(report));

    let figures = report.rungs.iter().flat_map(|rung| [&rung.read, &rung.write]).flatten();
    let spreads: Vec<f64> = figures.filter_map(Figure::spread).collect();
    let noise = (!spreads.is_empty()).then(|| (median(spreads) * 1e3).round() / 1e3);
    let was_loaded = report.rungs.iter().any(|r| r.imported.is_none() && r.layer != Layer::Link);
    summary.extend(match noise {
        Some(noise) if noise > HIGH_NOISE => Some(format!(
            "Noise is high, \u{b1}{}: trust only large differences, or raise --time.",
            percent(noise)
        )),
        Some(noise) => Some(format!("Noise is \u{b1}{}.", percent(noise))),
        None => was_loaded.then(|| "Noise is unknown: --time allowed one sample of each.".into()),
    });
    let mut shares = losses.iter().flatten().filter_map(|(_, figure)| figure.share);
    let is_grave = shares.any(|share| share < GRAVE_SHARE);
    match report.findings.first().map(|gravest| gravest.severity) {
        Some(Severity::Fault | Severity::Limit) => {}
        _ if is_grave => summary.push(
            "No fault was found that explains so large a loss. Look into that layer's own \
             software and settings."
                .into(),
        ),
        Some(Severity::Advice) => {
            summary.push("Nothing is wrong, but there is speed to gain.".into())
        }
        Some(Severity::Note) | None => summary.push("The doctor found nothing wrong.".into()),
    }
    let losing =
        |(rung, figure): (&Rung, &Figure)| (figure.share? < HEALTHY_SHARE).then_some(rung.layer);
    let [read, write] = losses.map(|loss| loss.and_then(losing));
    Verdict { read, write, noise, summary }
}

/// The rung with the least share, among those that the user's own traffic passes through.
fn greatest_loss(report: &Report, direction: Direction) -> Option<(&Rung, &Figure)> {
    let fastest =
        [Layer::Nfs, Layer::Rpc].into_iter().find_map(|l| report.best(l, direction, None));
    let transport = report.transport().or(fastest.and_then(|(rung, _)| rung.transport));
    let lower = [Layer::Wire, Layer::Rpc, Layer::Disk, Layer::Nfs];
    let lower = lower.into_iter().filter_map(|layer| report.best(layer, direction, transport));
    let others = report.rungs.iter().filter(|r| r.layer == Layer::Mount || r.imported.is_some());
    let others = others.filter_map(|rung| Some((rung, rung.figure(direction)?)));
    let shares = lower.chain(others).filter_map(|entry| Some((entry.1.share?, entry)));
    shares.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, entry)| entry)
}
