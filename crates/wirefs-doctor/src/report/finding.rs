//! A cause of lost speed, with its evidence and its remedy.

use serde::{Deserialize, Serialize};

use super::experiment::Experiment;

/// Gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something is broken, or set below its default, and that costs speed.
    Fault,
    /// One layer holds the others back.
    Limit,
    /// Nothing is wrong, but a change would gain speed.
    Advice,
    Note,
}

impl Severity {
    pub fn name(self) -> &'static str {
        ["fault", "limit", "advice", "note"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// An experiment showed it.
    Measured,
    /// Settings, counters or the ladder point to it.
    Inferred,
}

/// A change of a mount's options.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Remount {
    pub set: Vec<(&'static str, String)>,
    pub unset: Vec<&'static str>,
}

impl Remount {
    pub fn setting(options: &[(&'static str, u64)]) -> Self {
        let set = options.iter().map(|(name, value)| (*name, value.to_string())).collect();
        Self { set, unset: Vec::new() }
    }

    pub fn without(options: &[&'static str]) -> Self {
        Self { set: Vec::new(), unset: options.into() }
    }

    pub fn and(mut self, other: &Self) -> Self {
        self.set.extend_from_slice(&other.set);
        self.unset.extend_from_slice(&other.unset);
        self
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub id: String,
    pub severity: Severity,
    pub basis: Basis,
    pub title: String,
    pub evidence: Vec<String>,
    /// What to do, in words.
    pub remedy: String,
    /// The shell commands that do it.
    pub commands: Vec<String>,
    /// The speed after the remedy over the speed before it.
    pub gain: Option<f64>,
    /// What the remedy needs of the mount. The verdict adds it to the commands, with the others'.
    #[serde(skip)]
    pub remount: Option<Remount>,
}

impl Finding {
    pub fn new(id: &str, severity: Severity, title: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            severity,
            basis: Basis::Inferred,
            title: title.into(),
            evidence: Vec::new(),
            remedy: String::new(),
            commands: Vec::new(),
            gain: None,
            remount: None,
        }
    }

    pub fn because(mut self, evidence: impl IntoIterator<Item = String>) -> Self {
        self.evidence.extend(evidence);
        self
    }

    /// Cites `experiment`, and takes its gain if it showed one.
    pub fn tested_by(mut self, experiment: Option<&Experiment>) -> Self {
        let Some(experiment) = experiment else { return self };
        self.evidence.push(experiment.describe());
        if experiment.is_confirmed() {
            self.basis = Basis::Measured;
            self = self.gaining(experiment.gain());
        }
        self
    }

    pub fn gaining(self, gain: f64) -> Self {
        Self { gain: gain.is_finite().then(|| (gain * 100.0).round() / 100.0), ..self }
    }

    pub fn fixed_by(self, remedy: impl Into<String>, commands: Vec<String>) -> Self {
        Self { remedy: remedy.into(), commands, ..self }
    }

    pub fn remounting(self, change: Remount) -> Self {
        Self { remount: Some(change), ..self }
    }

    /// Its severity, basis and gain in a few words.
    pub fn standing(&self) -> String {
        let basis = ["measured", "inferred"][self.basis as usize];
        let gain = match self.gain {
            Some(gain) => format!(", gain {gain:.1}x"),
            None if self.severity == Severity::Note => String::new(),
            None => ", gain unknown".into(),
        };
        format!("{}, {basis}{gain}", self.severity.name())
    }
}
