//! What changed between two reports, which may come from different hosts.

use std::collections::{BTreeMap, BTreeSet};

use crate::report::{
    Comparison, Direction, Figure, Layer, Report, Rung, RungChange, SettingChange,
};
use crate::units::{percent, rate};

/// However steady the samples within each run, two runs differ by this factor for no reason.
const LEAST_CHANGE: f64 = 1.2;
/// The noise that is assumed of a figure with one sample.
const UNKNOWN_NOISE: f64 = 0.15;

impl Report {
    /// Adds to this report what has changed since `baseline`.
    pub fn compare_with(&mut self, baseline: &Self) {
        let rungs = rung_changes(baseline, self);
        let origins = Direction::BOTH.map(|direction| origin(&rungs, direction));
        let mut summary: Vec<String> = origins.iter().flatten().map(|c| describe(c)).collect();
        if rungs.is_empty() {
            summary.push("The two reports have no rung in common.".into());
        } else if summary.is_empty() {
            summary.push("No layer changed by more than the noise.".into());
        }
        let only_in = |one: &Self, other: &Self| {
            let ids = one.findings.iter().map(|finding| finding.id.clone());
            ids.filter(|id| other.findings.iter().all(|finding| finding.id != *id)).collect()
        };
        let [read, write] = origins.map(|change| change.map(|change| change.layer));
        self.comparison = Some(Comparison {
            baseline: baseline.origin(),
            summary,
            read,
            write,
            rungs,
            settings: setting_changes(baseline, self),
            new_findings: only_in(self, baseline),
            gone_findings: only_in(baseline, self),
        });
    }
}

fn setting_changes(baseline: &Report, report: &Report) -> Vec<SettingChange> {
    let (before, after) = (baseline.settings(), report.settings());
    // A host or a mount that one report never saw has not changed.
    let owner = |name: &str| name.split('.').next().map(String::from);
    let owners = |all: &BTreeMap<String, _>| all.keys().map(|n| owner(n)).collect::<BTreeSet<_>>();
    let shared = &owners(&before) & &owners(&after);
    let names: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
    names
        .into_iter()
        .filter(|name| shared.contains(&owner(name)) && before.get(*name) != after.get(*name))
        .map(|name| SettingChange {
            name: name.clone(),
            before: before.get(name).cloned(),
            after: after.get(name).cloned(),
        })
        .collect()
}

fn rung_changes(baseline: &Report, report: &Report) -> Vec<RungChange> {
    let mut changes = Vec::new();
    for rung in &report.rungs {
        let Some(old) = counterpart(rung, report, baseline) else { continue };
        for direction in Direction::BOTH {
            let figures = old.figure(direction).zip(rung.figure(direction));
            let Some((before, after)) = figures else { continue };
            let assumed = if rung.layer == Layer::Link { 0.0 } else { UNKNOWN_NOISE };
            let noise = |figure: &Figure| figure.spread().unwrap_or(assumed);
            let mut change = RungChange {
                layer: rung.layer,
                variant: rung.label(),
                direction,
                before: before.bytes_per_second,
                after: after.bytes_per_second,
                changed: false,
            };
            change.changed = change.size() > (LEAST_CHANGE + noise(before) + noise(after)).ln();
            changes.extend(change.size().is_finite().then_some(change));
        }
    }
    changes
}

/// The baseline's rung of the same name or, where each has only one of its kind, that one.
fn counterpart<'a>(rung: &Rung, report: &Report, baseline: &'a Report) -> Option<&'a Rung> {
    let is_kin = |other: &&Rung| (other.layer, other.transport) == (rung.layer, rung.transport);
    let kin: Vec<&Rung> = baseline.rungs.iter().filter(is_kin).collect();
    let is_alone = kin.len() == 1 && report.rungs.iter().filter(is_kin).count() == 1;
    let mut peers = baseline.rungs.iter().filter(|old| old.layer == rung.layer);
    peers.find(|old| old.label() == rung.label()).or(kin.first().copied().filter(|_| is_alone))
}

/// A change shows in every layer above its cause, so the cause is in the lowest layer that changed
/// about as much as any.
fn origin(changes: &[RungChange], direction: Direction) -> Option<&RungChange> {
    let changed = || changes.iter().filter(|c| c.changed && c.direction == direction);
    let largest = changed().map(RungChange::size).reduce(f64::max)?;
    let large = changed().filter(|change| change.size() >= largest * 0.6);
    let lowest_first = |a: &&RungChange, b: &&RungChange| {
        a.layer.cmp(&b.layer).then(b.size().total_cmp(&a.size()))
    };
    let sure = large.min_by(lowest_first)?;
    // Noise may leave a layer's own change in doubt, but not when the one above has moved with it.
    let carries_it = |it: &&RungChange| {
        it.direction == direction
            && it.layer < sure.layer.min(Layer::Disk)
            && sure.layer != Layer::Disk
            && (it.after < it.before) == (sure.after < sure.before)
            && it.size() >= sure.size() * 0.8
    };
    changes.iter().filter(carries_it).min_by(lowest_first).or(Some(sure))
}

fn describe(change: &RungChange) -> String {
    format!(
        "For {}, the change starts at {} ({}): {} is {} of the baseline's {}.",
        change.direction.plural(),
        change.layer.name(),
        change.variant,
        rate(change.after),
        percent(change.after / change.before),
        rate(change.before),
    )
}
