//! What a report keeps of a host and of a mount. Agents send [`Host`] as it is.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::rung::Transport;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    pub name: String,
    /// Versions, limits and module parameters.
    pub settings: BTreeMap<String, String>,
    pub ports: Vec<Port>,
}

impl Host {
    pub fn number(&self, setting: &str) -> Option<u64> {
        self.settings.get(setting)?.parse().ok()
    }

    /// Replaces each port's counters by how much they had grown by the time of `later`.
    pub fn keep_growth(&mut self, later: &Self) {
        let growth = |before: &BTreeMap<String, u64>, after: &BTreeMap<String, u64>| {
            let grown = after.iter().map(|(name, value)| {
                (name.clone(), value.saturating_sub(*before.get(name).unwrap_or(&0)))
            });
            grown.filter(|(_, growth)| *growth > 0).collect()
        };
        for port in &mut self.ports {
            let after = later.ports.iter().find(|after| after.name == port.name).unwrap_or(port);
            (port.errors, port.pauses) =
                (growth(&port.errors, &after.errors), growth(&port.pauses, &after.pauses));
        }
    }

    /// The ports that lead to the other end, or all of them if there is no other end.
    pub fn ports_that_matter(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(|port| port.in_use != Some(false))
    }
}

/// A port of an RDMA device, or a network interface.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Port {
    /// `mlx5_0/1`, or `eth0`.
    pub name: String,
    /// For RDMA, `InfiniBand` (which includes Omni-Path) or `Ethernet`.
    pub rdma: Option<String>,
    pub interface: Option<String>,
    pub in_use: Option<bool>,
    pub up: bool,
    /// Of data, after line coding. Software devices have none.
    pub bytes_per_second: Option<f64>,
    pub mtu: Option<u64>,
    pub pci_address: Option<String>,
    pub pcie: Option<Pcie>,
    /// What the card could do in a better slot.
    pub pcie_capable: Option<Pcie>,
    pub numa_node: Option<u64>,
    /// Whether the process may run on a core of the port's NUMA node.
    pub near: Option<bool>,
    pub driver: Option<String>,
    pub firmware: Option<String>,
    pub traffic_class: Option<u64>,
    /// Error and congestion counters that are not zero. After a load, their growth under it.
    pub errors: BTreeMap<String, u64>,
    pub pauses: BTreeMap<String, u64>,
}

impl Port {
    /// The lower of the port's rate and its slot's.
    pub fn ceiling(&self) -> Option<f64> {
        let slot = self.pcie.map_or(f64::INFINITY, Pcie::bytes_per_second);
        self.bytes_per_second.filter(|_| self.up).map(|rate| rate.min(slot))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pcie {
    pub gigatransfers: f64,
    pub lanes: u32,
}

impl Pcie {
    /// After line coding: 8b/10b up to 5 GT/s, 128b/130b up to 32, and none from 64 on.
    pub fn bytes_per_second(self) -> f64 {
        let coding = match self.gigatransfers {
            ..8.0 => 0.8,
            ..64.0 => 128.0 / 130.0,
            _ => 1.0,
        };
        self.gigatransfers * 1e9 * coding * f64::from(self.lanes) / 8.0
    }
}

impl std::fmt::Display for Pcie {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} GT/s x{}", self.gigatransfers, self.lanes)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mount {
    pub point: String,
    pub source: String,
    pub file_system: String,
    /// An option with no value has an empty one.
    pub options: BTreeMap<String, String>,
    /// `major:minor`, which names its folder in /sys/class/bdi.
    pub device: String,
    pub read_ahead_bytes: Option<u64>,
    /// Those that the kernel really made, whatever `nconnect` asked for.
    pub connections: Option<u32>,
}

impl Mount {
    pub fn is_nfs(&self) -> bool {
        matches!(self.file_system.as_str(), "nfs" | "nfs4")
    }

    pub fn has(&self, option: &str) -> bool {
        self.options.contains_key(option)
    }

    pub fn number(&self, option: &str) -> Option<u64> {
        self.options.get(option)?.parse().ok()
    }

    /// The smaller of `rsize` and `wsize`.
    pub fn call_bytes(&self) -> Option<u64> {
        Some(self.number("rsize")?.min(self.number("wsize")?)).filter(|_| self.is_nfs())
    }

    pub fn transport(&self) -> Option<Transport> {
        match self.options.get("proto").map(|proto| proto.trim_end_matches('6')) {
            Some("rdma") => Some(Transport::Rdma),
            Some("tcp") => Some(Transport::Tcp),
            _ if self.file_system == "fuse.glusterfs" && !self.source.ends_with(".rdma") => {
                Some(Transport::Tcp)
            }
            _ => None,
        }
    }

    /// The client's module parameter that caps this mount's calls in flight.
    pub fn slots_setting(&self) -> Option<&'static str> {
        match (self.options.get("vers")?.as_str(), self.transport()?) {
            ("3" | "4.0", Transport::Tcp) => Some("sunrpc.tcp_max_slot_table_entries"),
            ("3" | "4.0", Transport::Rdma) => Some("sunrpc.rdma_slot_table_entries"),
            _ => Some("nfs.max_session_slots"),
        }
    }
}
