//! The verdict in words. What was not measured is never called well.

use super::ladder::{greatest_loss, is_comparable};
use super::{fleet, losses, parallel, watched};
use crate::report::{Direction, Figure, Layer, Report, Rung, Severity, Verdict};
use crate::units::{median, percent, size};

/// A layer that keeps this share of the one below loses nothing worth naming.
const HEALTHY_SHARE: f64 = 0.8;
/// Above this spread, small differences between figures mean nothing.
const HIGH_NOISE: f64 = 0.15;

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
    summary.extend(report.rungs.iter().filter_map(uncompared));
    summary.extend(report.watched.iter().flat_map(watched::summary));
    summary.extend(fleet::summary(&report.fleet));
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
    summary.extend(unmeasured(report));
    summary.extend(conclusion(report).map(String::from));
    let losing =
        |(rung, figure): (&Rung, &Figure)| (figure.share? < HEALTHY_SHARE).then_some(rung.layer);
    let [read, write] = losses.map(|loss| loss.and_then(losing));
    Verdict { read, write, noise, summary, remount: Vec::new() }
}

fn uncompared(rung: &Rung) -> Option<String> {
    let shape =
        rung.read.as_ref().or(rung.write.as_ref())?.shape.filter(|it| !is_comparable(Some(*it)))?;
    Some(format!(
        "{} moves blocks of {}, so it is not compared with the layers below.",
        rung.label(),
        size(shape.block_bytes)
    ))
}

fn unmeasured(report: &Report) -> Option<String> {
    let has = |layers: &[Layer]| report.rungs.iter().any(|rung| layers.contains(&rung.layer));
    let target = [Layer::Nfs, Layer::Mount];
    let lacks =
        |direction| has(&target) && target.iter().all(|it| report.rate(*it, direction).is_none());
    let is_local = report
        .mount
        .as_ref()
        .is_some_and(|mount| mount.source.starts_with('/') || mount.file_system == "tmpfs");
    let gaps = [
        (!has(&[Layer::Wire]) && !is_local, "the bare network"),
        (!has(&[Layer::Disk]) && !is_local, "the server's storage"),
        (!has(&target) && report.fleet.is_empty(), "what a file system can do over them"),
        (lacks(Direction::Read), "reads"),
        (lacks(Direction::Write), "writes"),
        (has(&target) && report.everyday.is_empty(), "small operations"),
    ];
    let gaps: Vec<_> =
        gaps.into_iter().filter(|(is_gap, _)| *is_gap).map(|(_, what)| what).collect();
    (!gaps.is_empty()).then(|| format!("Not measured: {}.", gaps.join(", ")))
}

fn conclusion(report: &Report) -> Option<&'static str> {
    let is_unexplained = report.findings.iter().any(|finding| finding.id == losses::ID);
    let gravest = report.findings.iter().find(|finding| finding.id != losses::ID);
    let figures = report.rungs.iter().flat_map(|rung| [&rung.read, &rung.write]).flatten();
    let has_compared =
        report.fleet.len() > 1 || figures.into_iter().any(|figure| figure.share.is_some());
    Some(match gravest.map_or(Severity::Note, |finding| finding.severity) {
        Severity::Fault | Severity::Limit => return None,
        _ if is_unexplained => "No fault was found that explains so large a loss.",
        _ if !has_compared => {
            "No setting looks wrong. There were no two layers to compare, so the speed is not judged."
        }
        Severity::Advice => "Nothing that was measured is wrong, but there is speed to gain.",
        Severity::Note => "The doctor found nothing wrong in what it measured.",
    })
}
