//! What `wirefs status` reports, and whom `wirefs evict` means.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use wirefs_store::ExportId;
use wirefs_transport::server::LoopCounters;

use super::ClusterStatus;
use super::file_names::FileNames;
use crate::access::Exported;
use crate::config::escaped;
use crate::nfs4::ClientReport;
use crate::server::Running;
use crate::service::NfsService;
use crate::throttle::Limit;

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
    /// Whom each export admits, in order of precedence.
    pub entries: Vec<EntryStatus>,
    pub limits: Vec<Limit>,
    pub load: Load,
    /// NFSv4 clients, and the NFSv3 hosts that use locks.
    pub clients: Vec<ClientStatus>,
    pub cluster: Option<ClusterStatus>,
}

/// One client of one export, in the words of exports(5).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct EntryStatus {
    pub export: String,
    pub client: String,
    pub options: String,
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
    pub delegations: u64,
    pub layouts: u64,
    pub in_grace: bool,
    pub pool_bytes: u64,
    pub pool_limit_bytes: u64,
    pub workers: u64,
    pub descriptors: u64,
}

/// One NFSv4 client, or one NFSv3 host that uses locks.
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
    pub delegations: u64,
    /// Whether its lease has run out. It keeps its state until another needs it.
    pub absent: bool,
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
        let state = running.service.nfs4.counts();
        Self {
            tcp_connections: sum(|counters| counters.tcp_connections.get()),
            rdma_connections: sum(|counters| counters.rdma_connections.get()),
            credits: sum(|counters| counters.credits.get()),
            workers: sum(|counters| counters.workers.get()),
            clients: state.clients as u64,
            sessions: state.sessions as u64,
            slots: state.slots as u64,
            opens: state.opens as u64,
            locks: state.locks as u64,
            delegations: state.delegations as u64,
            layouts: state.layouts as u64,
            in_grace: state.in_grace,
            pool_bytes: running.budget.mapped_bytes() as u64,
            pool_limit_bytes: running.budget.limit_bytes() as u64,
            descriptors: running.service.store.open_descriptors() as u64,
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
            entries: table.exports().iter().flat_map(entries_of).collect(),
            limits: running.service.throttle.limits(),
            load: Load::of(running),
            clients: describe(running, all_clients(running)),
            cluster: running.membership.as_ref().map(|it| ClusterStatus::of(&it.view)),
        }
    }
}

fn all_clients(running: &Running) -> Vec<ClientReport> {
    [running.service.nfs4.clients(), running.service.nlm.clients()].concat()
}

fn entries_of(exported: &Exported) -> impl Iterator<Item = EntryStatus> {
    exported.served().map(|entry| EntryStatus {
        export: escaped(&exported.path),
        client: entry.client.to_string(),
        options: entry.options.to_string(),
    })
}

fn describe(running: &Running, clients: Vec<ClientReport>) -> Vec<ClientStatus> {
    let (table, names) = (running.service.access.current(), FileNames::of_open_files());
    let describe = |client: ClientReport| {
        let locks = client.locks.iter().map(|lock| {
            let export = table.get(ExportId(lock.export)).map(|exported| exported.export.path());
            LockStatus {
                file: names.name(export, lock.fileid),
                inode: lock.fileid,
                exclusive: lock.exclusive,
                first_byte: lock.first,
                last_byte: Some(lock.last).filter(|&last| last != u64::MAX),
            }
        });
        ClientStatus {
            id: format!("{:016x}", client.id),
            name: client.name,
            address: client.address.map(|address| address.ip()),
            version: if client.is_nlm { "3".into() } else { format!("4.{}", client.minor_version) },
            sessions: client.sessions as u64,
            opens: client.opens as u64,
            delegations: client.delegations as u64,
            absent: client.is_absent,
            locks: locks.collect(),
        }
    };
    clients.into_iter().map(describe).collect()
}

/// Frees the state of every client that `whom` names: by its ID, its address or its host name.
pub(super) fn evict(running: &Running, whom: &str) -> Vec<ClientStatus> {
    let NfsService { nfs4, nlm, .. } = &*running.service;
    let address = whom.parse::<IpAddr>().ok().map(|address| address.to_canonical());
    let mut named = all_clients(running);
    named.retain(|client| {
        format!("{:016x}", client.id) == whom
            || client.address.is_some_and(|at| Some(at.ip()) == address)
            || client.name == whom
            || host_name(&client.name) == Some(whom)
    });
    let ids: Vec<u64> = named.iter().map(|client| client.id).collect();
    let clients = describe(running, named).into_iter().zip(ids);
    let evicted =
        clients.filter(|&(_, id)| nlm.evict(id) || nfs4.evict(id)).map(|(client, _)| client);
    evicted.inspect(|client| tracing::info!("evicted {} ({})", client.id, client.name)).collect()
}

/// Finds the host in `Linux NFSv4.2 [ID/]HOST`, or in our own client's `wirefs HOST PROCESS ID`.
pub(super) fn host_name(client_name: &str) -> Option<&str> {
    match client_name.split(' ').collect::<Vec<_>>()[..] {
        ["Linux", _, host] => host.rsplit('/').next(),
        ["wirefs", host, ..] => Some(host),
        _ => None,
    }
}
