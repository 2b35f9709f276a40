//! What changed since a baseline.

use serde::{Deserialize, Serialize};

use super::rung::{Direction, Layer};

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
    pub fn size(&self) -> f64 {
        (self.after / self.before).ln().abs()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SettingChange {
    pub name: String,
    pub before: Option<String>,
    pub after: Option<String>,
}
