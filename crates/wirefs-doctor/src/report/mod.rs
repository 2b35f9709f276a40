//! The report. Its JSON is a promise: keys are added, and never renamed or given a new meaning.

mod activity;
mod comparison;
mod everyday;
mod experiment;
mod finding;
mod fleet;
mod host;
mod rung;
mod settings;
mod watched;

use serde::{Deserialize, Serialize};

pub(crate) use activity::{Activity, Counters, Cpu, Segments, Steadiness};
pub(crate) use comparison::{Comparison, RungChange, SettingChange};
pub(crate) use everyday::{Everyday, Work};
pub(crate) use experiment::{Arm, Change, Experiment};
pub(crate) use finding::{Basis, Finding, Remount, Severity};
pub(crate) use fleet::FleetNode;
pub(crate) use host::{Host, Mount, Pcie, Port};
pub(crate) use rung::{
    Direction, Figure, Layer, Rung, SearchPoint, Shape, Transport, mount_variant,
};
pub(crate) use watched::{Calls, Watched};

/// Goes up only if a reader of the last version would misread the new one.
pub(crate) const VERSION: u32 = 1;

/// What the doctor measured, and what it makes of that.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub(crate) version: u32,
    /// The release that measured.
    pub(crate) wirefs: String,
    pub(crate) created: String,
    pub(crate) target: Option<String>,
    pub(crate) verdict: Verdict,
    /// Gravest first.
    pub(crate) findings: Vec<Finding>,
    /// From the link up.
    pub(crate) rungs: Vec<Rung>,
    /// Small operations, by kind and layer.
    pub(crate) everyday: Vec<Everyday>,
    /// With `--watch`, what the mount's own users did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) watched: Option<Watched>,
    /// Clients that loaded the target together.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) fleet: Vec<FleetNode>,
    pub(crate) experiments: Vec<Experiment>,
    pub(crate) counters: Counters,
    pub(crate) mount: Option<Mount>,
    /// The doctor's own host, then each agent's.
    pub(crate) hosts: Vec<Host>,
    pub(crate) notes: Vec<Note>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) comparison: Option<Comparison>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Verdict {
    /// The layer that loses most.
    pub read: Option<Layer>,
    pub write: Option<Layer>,
    /// The median spread of the figures that were sampled more than once.
    pub noise: Option<f64>,
    pub summary: Vec<String>,
    /// The commands that mount again with every fix.
    pub remount: Vec<String>,
}

/// What was not measured and why, or how to read a figure.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Note {
    pub text: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub commands: Vec<String>,
}

impl Report {
    /// A report with nothing in it yet, to import into.
    pub fn new() -> Self {
        Self {
            version: VERSION,
            wirefs: env!("CARGO_PKG_VERSION").into(),
            created: format!("{:.0}", jiff::Timestamp::now()),
            ..Self::default()
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key of a report is a string") + "\n"
    }

    pub(crate) fn note(&mut self, text: impl Into<String>, commands: Vec<String>) {
        let note = Note { text: text.into(), commands };
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub(crate) fn experiment(&self, change: Change) -> Option<&Experiment> {
        self.experiments.iter().find(|experiment| experiment.change == change)
    }

    /// The rung of `layer` that is fastest in `direction`. Where the layer was measured over
    /// `transport`, no other transport counts.
    pub(crate) fn best(
        &self,
        layer: Layer,
        direction: Direction,
        transport: Option<Transport>,
    ) -> Option<(&Rung, &Figure)> {
        let rungs = self.rungs.iter().filter(|rung| rung.layer == layer);
        let figures = rungs.filter_map(|rung| Some((rung, rung.figure(direction)?)));
        let rank = |(rung, figure): &(&Rung, &Figure)| {
            (transport.is_some() && rung.transport == transport, figure.bytes_per_second as u64)
        };
        figures.max_by_key(rank)
    }

    /// The best rate of `layer`, over the mount's transport if there is a choice.
    pub(crate) fn rate(&self, layer: Layer, direction: Direction) -> Option<f64> {
        Some(self.best(layer, direction, self.transport())?.1.bytes_per_second)
    }

    /// Operations a second.
    pub(crate) fn pace(&self, work: Work, layer: Layer) -> Option<f64> {
        let found = self.everyday.iter().find(|it| (it.work, it.layer) == (work, layer))?;
        Some(found.operations_per_second).filter(|pace| *pace > 0.0)
    }

    /// What the user's own traffic travels over, if that is known.
    pub(crate) fn transport(&self) -> Option<Transport> {
        self.mount.as_ref()?.transport()
    }

    pub(crate) fn client(&self) -> Option<&Host> {
        self.hosts.first()
    }

    pub(crate) fn server(&self) -> Option<&Host> {
        self.hosts.get(1)
    }
}
