//! One client of a fleet. The doctors of a fleet pass it to each other as it is.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::activity::Segments;
use super::rung::Direction;
use crate::units::median;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FleetNode {
    /// Its host's name, and its address toward the server.
    pub name: String,
    /// The address that it has mounted.
    pub server: Option<String>,
    /// Bytes a second in each round, while every node ran.
    pub read: Vec<f64>,
    pub write: Vec<f64>,
    pub round_trip_seconds: Option<f64>,
    pub segments: Option<Segments>,
    pub settings: BTreeMap<String, String>,
    /// Why it stopped early.
    pub failure: Option<String>,
}

impl FleetNode {
    pub fn rate(&self, direction: Direction) -> Option<f64> {
        let samples = [&self.read, &self.write][direction as usize];
        (!samples.is_empty()).then(|| median(samples.iter().copied()))
    }
}
