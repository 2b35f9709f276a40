//! The report. Its JSON is a promise: keys are added, and never renamed or given a new meaning.

mod experiment;
mod finding;
mod host;
mod rung;

use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::compare::Comparison;
use crate::{Error, Result, verdict};
pub(crate) use experiment::{Arm, Change, Counters, Cpu, Experiment};
pub(crate) use finding::{Basis, Finding, Severity};
pub(crate) use host::{Host, Mount, Pcie, Port};
pub(crate) use rung::{
    Direction, Figure, Layer, Rung, SearchPoint, Shape, Transport, mount_variant,
};

/// Goes up only if a reader of the last version would misread the new one.
const VERSION: u32 = 1;
/// Far above any report or benchmark output, and small enough to refuse a data file quickly.
const INPUT_BYTES_LIMIT: u64 = 64 << 20;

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

    /// Opens a saved report, and judges its measurements by today's rules.
    pub fn load(path: &Path) -> Result<Self> {
        let unreadable = |cause| Error::Unreadable { path: path.into(), cause };
        let mut report = Self::parse(&read_text(path)?).map_err(unreadable)?;
        report.comparison = None;
        verdict::judge(&mut report);
        Ok(report)
    }

    fn parse(text: &str) -> std::result::Result<Self, String> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
            wirefs: String,
        }
        let not_a_report = |error| format!("not a report saved by `wirefs doctor` ({error})");
        let head: Head = serde_json::from_str(text).map_err(not_a_report)?;
        if head.version > VERSION {
            let Head { version, wirefs } = head;
            return Err(format!("a version {version} report needs wirefs {wirefs:?} or later"));
        }
        serde_json::from_str(text).map_err(not_a_report)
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

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(INPUT_BYTES_LIMIT + 1).read_to_end(&mut bytes))
        .map_err(Error::io(format!("read {}", path.display())))?;
    if bytes.len() as u64 > INPUT_BYTES_LIMIT {
        let cause = "too large to be a report or a benchmark's output".into();
        return Err(Error::Unreadable { path: path.into(), cause });
    }
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into())
}
