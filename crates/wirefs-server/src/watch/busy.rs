//! One row of rates.

use serde::{Deserialize, Serialize};

/// The rates of one export, operation, client, user, file or member.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Busy {
    /// Safe to print.
    pub name: String,
    pub operations_per_second: f64,
    pub read_bytes_per_second: f64,
    pub written_bytes_per_second: f64,
    /// Known for exports and operations.
    pub errors_per_second: Option<f64>,
    /// Known for exports and operations.
    pub mean_latency_seconds: Option<f64>,
}
