//! What changed between two reports, which may come from different hosts.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::report::{Direction, Figure, Host, Layer, Report, Rung};
use crate::units::{percent, rate};

/// However steady the samples within each run, two runs differ by this factor for no reason.
const LEAST_CHANGE: f64 = 1.2;
/// The noise that is assumed of a figure with one sample.
const UNKNOWN_NOISE: f64 = 0.15;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Comparison {
    /// The baseline's host and time.
    pub baseline: String,
    pub summary: Vec<String>,
    /// The layer where the change starts.
    pub read: Option<Layer>,
    pub write: Option<Layer>,
    pub rungs: Vec<RungChange>,
    pub settings: Vec<SettingChange>,
    /// The ids that only this report has, and that only the baseline has.
    pub new_findings: Vec<String>,
    pub gone_findings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RungChange {
    pub layer: Layer,
    pub variant: String,
    pub direction: Direction,
    pub before: f64,
    pub after: f64,
    /// Whether the difference is more than the noise of the two figures.
    pub changed: bool,
}

impl RungChange {
    pub fn difference(&self) -> String {
        format!("{:+.0}%", (self.after / self.before - 1.0) * 100.0)
    }

    /// Halving and doubling are changes of the same size.
    fn size(&self) -> f64 {
        (self.after / self.before).ln().abs()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SettingChange {
    pub name: String,
    pub before: Option<String>,
    pub after: Option<String>,
}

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

    /// Where and when it was made.
    pub(crate) fn origin(&self) -> String {
        let host = self.client().map_or("imported", |host| &host.name);
        format!("{host}, {}", self.created)
    }

    /// Every setting, under a name that does not depend on what a host or a port is called.
    pub(crate) fn settings(&self) -> BTreeMap<String, String> {
        let mut settings = BTreeMap::new();
        for (index, host) in self.hosts.iter().enumerate() {
            let role = match index {
                0 => "client".into(),
                1 => "server".into(),
                _ => format!("server{index}"),
            };
            settings.extend(host_settings(host).map(|(name, v)| (format!("{role}.{name}"), v)));
        }
        if let Some(mount) = &self.mount {
            let options = mount.options.iter().filter(|(name, _)| !name.ends_with("addr"));
            let options = options.map(|(name, value)| {
                (name.as_str(), Some(if value.is_empty() { "set".into() } else { value.clone() }))
            });
            let others = [
                ("file_system", Some(mount.file_system.clone())),
                ("read_ahead_kb", mount.read_ahead_bytes.map(|bytes| (bytes >> 10).to_string())),
                ("connections", mount.connections.map(|count| count.to_string())),
            ];
            let all = options.chain(others);
            settings
                .extend(all.filter_map(|(name, value)| Some((format!("mount.{name}"), value?))));
        }
        settings
    }
}

fn host_settings(host: &Host) -> impl Iterator<Item = (String, String)> {
    let ports = host.ports_that_matter().enumerate().flat_map(|(index, port)| {
        let number = |value: Option<u64>| value.map(|value| value.to_string());
        let fields = [
            ("name", Some(port.name.clone())),
            ("state", Some(if port.up { "up" } else { "down" }.into())),
            ("rate", port.bytes_per_second.map(rate)),
            ("mtu", number(port.mtu)),
            ("pcie", port.pcie.map(|pcie| pcie.to_string())),
            ("numa_node", number(port.numa_node)),
            ("driver", port.driver.clone()),
            ("firmware", port.firmware.clone()),
            ("traffic_class", number(port.traffic_class)),
        ];
        let named = move |(name, value): (&str, Option<String>)| {
            Some((format!("port{}.{name}", index + 1), value?))
        };
        fields.into_iter().filter_map(named)
    });
    host.settings.clone().into_iter().chain(ports)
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
    large.min_by(|a, b| a.layer.cmp(&b.layer).then(b.size().total_cmp(&a.size())))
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
