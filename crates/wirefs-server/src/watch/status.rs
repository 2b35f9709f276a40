//! What `wirefs status` reports, and whom `wirefs evict` means.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use wirefs_transport::server::LoopCounters;

use crate::config::escaped;
use crate::server::Running;

/// A server's exports, clients and locks. All its text is safe to print.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub uptime_seconds: u64,
    pub port: u16,
    pub rdma_port: Option<u16>,
    pub exports: Vec<String>,
    pub load: Load,
    /// NFSv4 clients. NFSv3 has no state to list.
    pub clients: Vec<ClientStatus>,
}

/// What a server holds at one moment.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Load {
    pub tcp_connections: u64,
    pub rdma_connections: u64,
    pub credits: u64,
    pub clients: u64,
    pub sessions: u64,
    pub slots: u64,
    pub opens: u64,
    pub locks: u64,
    pub in_grace: bool,
    pub pool_bytes: u64,
    pub pool_limit_bytes: u64,
    pub workers: u64,
    pub descriptors: u64,
}

/// One NFSv4 client.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ClientStatus {
    /// Its client ID, in hexadecimal.
    pub id: String,
    /// What it calls itself. For Linux, this ends in its host name.
    pub name: String,
    /// `None` for a client that has not come back since a restart.
    pub address: Option<IpAddr>,
    pub version: String,
    pub sessions: u64,
    pub opens: u64,
    pub locks: Vec<LockStatus>,
}

/// One byte-range lock.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LockStatus {
    /// The path where it is known, or else the export and the inode number.
    pub file: String,
    pub inode: u64,
    pub exclusive: bool,
    pub first_byte: u64,
    /// `None` reaches to the end of the file, however it grows.
    pub last_byte: Option<u64>,
}

impl Load {
    pub(super) fn of(running: &Running) -> Self {
        let sum = |value: fn(&LoopCounters) -> u64| running.loops.iter().map(|it| value(it)).sum();
        Self {
            tcp_connections: sum(|counters| counters.tcp_connections.get()),
            rdma_connections: sum(|counters| counters.rdma_connections.get()),
            credits: sum(|counters| counters.credits.get()),
            workers: sum(|counters| counters.workers.get()),
            pool_bytes: running.budget.mapped_bytes() as u64,
            pool_limit_bytes: running.budget.limit_bytes() as u64,
            descriptors: running.service.store.open_descriptors() as u64,
            ..Self::default()
        }
    }
}

impl Status {
    pub(super) fn of(running: &Running) -> Self {
        let table = running.service.access.current();
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            uptime_seconds: running.started.elapsed().as_secs(),
            port: running.port,
            rdma_port: running.rdma_port,
            exports: table.exports().iter().map(|exported| escaped(&exported.path)).collect(),
            load: Load::of(running),
            clients: Vec::new(),
        }
    }
}
