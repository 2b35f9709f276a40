//! What the kernels counted, before the doctor's load and under it.

use serde::{Deserialize, Serialize};

/// Shares of the time that a host's cores were busy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cpu {
    pub busiest: f64,
    pub mean: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    /// The quickest of several TCP handshakes.
    pub round_trip_seconds: Option<f64>,
    /// Under many small reads, the mean number of the mount's calls that had been sent.
    pub calls_in_flight: Option<f64>,
    /// And of those that waited in the client for their turn.
    pub calls_waiting: Option<f64>,
    /// The share of a buffered write that was spent waiting for COMMIT.
    pub commit_share: Option<f64>,
    pub retransmissions: Option<u64>,
    /// The share of the time that the kernel server had no idle thread, under direct reads.
    pub server_threads_busy: Option<f64>,
    pub client_cpu: Option<Cpu>,
    pub server_cpu: Option<Cpu>,
    /// Before the doctor applied any load.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_client: Option<Activity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_server: Option<Activity>,
    /// What the client sent over TCP during the run, and the server under reads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_segments: Option<Segments>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_segments: Option<Segments>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_mtu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steadiness: Option<Steadiness>,
}

/// How the target answered before any load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Steadiness {
    /// For so long, no TCP handshake was answered.
    pub longest_silence_seconds: Option<f64>,
    /// To make a small file and remove it.
    pub quickest_change_seconds: Option<f64>,
    pub slowest_change_seconds: Option<f64>,
}

/// What a host did for a while. Agents send it as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    pub cpu: Option<Cpu>,
    /// The share of samples in which no nfsd thread was idle.
    pub threads_busy: Option<f64>,
    /// The share of the time that its busiest block device had work.
    pub disk_busy: Option<f64>,
    /// Of its busiest interface, in the busier direction.
    pub network_bytes_per_second: Option<f64>,
    pub segments: Option<Segments>,
}

/// The TCP segments that a host sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Segments {
    pub sent: u64,
    /// Without those that had arrived after all.
    pub resent: u64,
}

impl Segments {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            sent: self.sent.saturating_sub(earlier.sent),
            resent: self.resent.saturating_sub(earlier.resent),
        }
    }

    pub fn resent_share(self) -> f64 {
        self.resent as f64 / self.sent.max(1) as f64
    }
}
