//! The rungs of small operations, which is what most programs do.

use serde::{Deserialize, Serialize};

use super::rung::Layer;
use crate::units::median;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    /// Of 4 KiB, with 16 in flight.
    RandomReads,
    RandomWrites,
    /// Of 4 KiB from the server's memory, one at a time: the cost of a bare call.
    SingleReads,
    /// Of 4 KiB, one at a time, each made durable.
    SyncedWrites,
    /// Each is made, given 4 KiB, closed and removed.
    SmallFiles,
    /// One from a later release.
    #[serde(other)]
    Unknown,
}

impl Work {
    pub const ALL: [Self; 5] = [
        Self::RandomReads,
        Self::RandomWrites,
        Self::SingleReads,
        Self::SyncedWrites,
        Self::SmallFiles,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::RandomReads => "random 4 KiB reads",
            Self::RandomWrites => "random 4 KiB writes",
            Self::SingleReads => "single 4 KiB reads",
            Self::SyncedWrites => "synced 4 KiB writes",
            Self::SmallFiles => "small files",
            Self::Unknown => "other work",
        }
    }

    pub fn writes(self) -> bool {
        !matches!(self, Self::RandomReads | Self::SingleReads)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Everyday {
    pub work: Work,
    pub layer: Layer,
    /// The median of the samples.
    pub operations_per_second: f64,
    pub samples: Vec<f64>,
}

impl Everyday {
    pub fn add_sample(&mut self, per_second: f64) {
        self.samples.push((per_second * 10.0).round() / 10.0);
        self.operations_per_second = median(self.samples.iter().copied());
    }
}
