//! What an administrator is shown of clients and their locks.

use std::net::SocketAddr;
use std::time::Instant;

use wirefs_store::Handle;

use super::grace::NLM_PREFIX;
use super::service::Nfs4;
use super::state::client::{Client, Standing};
use crate::file_state::{Lock, LockOwner, Range};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClientReport {
    pub id: u64,
    /// Printable ASCII.
    pub name: String,
    /// `None` for a client of the last run that has not come back to reclaim.
    pub address: Option<SocketAddr>,
    pub minor_version: u32,
    /// Whether it is an NFSv3 host, known only by its locks.
    pub is_nlm: bool,
    pub sessions: usize,
    pub slots: usize,
    pub opens: usize,
    pub delegations: usize,
    /// Whether its lease has run out, and it keeps its state only while nobody needs it.
    pub is_absent: bool,
    pub locks: Vec<LockReport>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LockReport {
    /// Printable ASCII.
    pub owner: String,
    /// The store's id of the export.
    pub export: u64,
    pub fileid: u64,
    pub exclusive: bool,
    pub first: u64,
    pub last: u64,
}

impl LockReport {
    pub fn new(owner: String, file: &Handle, lock: &Lock<LockOwner>) -> Self {
        let (export, fileid, Range { first, last }) = (file.export().0, file.fileid(), lock.range);
        Self { owner, export, fileid, exclusive: lock.exclusive, first, last }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub clients: usize,
    pub sessions: usize,
    pub slots: usize,
    pub opens: usize,
    pub locks: usize,
    pub delegations: usize,
    pub layouts: usize,
    pub in_grace: bool,
}

impl Nfs4 {
    pub fn counts(&self) -> Counts {
        let (registry, common) = (self.state.registry(), &self.state.common);
        Counts {
            clients: registry.records.len(),
            sessions: registry.sessions.len(),
            slots: registry.slots,
            opens: common.opens.clones(),
            locks: self.files().locked_ranges(),
            delegations: common.delegations.clones(),
            layouts: common.layouts.clones(),
            in_grace: self.state.in_grace(),
        }
    }

    /// Sorted by id.
    pub fn clients(&self) -> Vec<ClientReport> {
        let registry = self.state.registry();
        let is_missing = |name: &str| !registry.knows(name) && !name.starts_with(NLM_PREFIX);
        let awaited = registry.recovery.awaited().iter().filter(|(name, _)| is_missing(name));
        let mut reports: Vec<_> = awaited
            .map(|(name, &id)| ClientReport { id, name: name.clone(), ..ClientReport::default() })
            .collect();
        let confirmed = registry.records.values().filter(|record| record.confirmed);
        let confirmed: Vec<_> =
            confirmed.map(|it| (it.client.clone(), it.sessions.clone())).collect();
        drop(registry);
        reports.extend(confirmed.iter().map(|(client, sessions)| {
            let (locks, holdings) = (self.locks_of(client), client.holdings());
            ClientReport {
                id: client.id,
                name: client.name.clone(),
                address: Some(client.creator.address),
                minor_version: client.creator.minor_version,
                is_nlm: false,
                sessions: sessions.len(),
                slots: sessions.iter().map(|session| session.fore.max_requests as usize).sum(),
                opens: holdings.open_count(),
                delegations: holdings.delegation_count(),
                is_absent: client.standing() != Standing::Present,
                locks,
            }
        }));
        reports.sort_unstable_by_key(|report| report.id);
        reports
    }

    fn locks_of(&self, client: &Client) -> Vec<LockReport> {
        let (files, now, mut reports) =
            (client.holdings().locked_files(), Instant::now(), Vec::new());
        for file in files {
            self.files().with(file.id, now, |state| {
                let own =
                    state.locks().locks().iter().filter(|it| it.owner.holder.id() == client.id);
                reports.extend(own.map(|lock| {
                    LockReport::new(lock.owner.name.escape_ascii().to_string(), &file.handle, lock)
                }));
            });
        }
        reports.sort_unstable_by_key(|lock| (lock.export, lock.fileid, lock.first));
        reports
    }
}
