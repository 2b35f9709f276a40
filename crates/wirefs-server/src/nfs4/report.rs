//! What an administrator is shown of clients and their locks.

use std::collections::HashMap;
use std::net::SocketAddr;

use super::Nfs4;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClientReport {
    pub id: u64,
    /// Printable ASCII.
    pub name: String,
    /// `None` for a client of the last run that has not come back to reclaim.
    pub address: Option<SocketAddr>,
    pub minor_version: u32,
    pub sessions: usize,
    pub slots: usize,
    pub opens: usize,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub clients: usize,
    pub sessions: usize,
    pub slots: usize,
    pub opens: usize,
    pub locks: usize,
    pub in_grace: bool,
}

impl Nfs4 {
    pub fn counts(&self) -> Counts {
        let state = self.state();
        Counts {
            clients: state.clients.len(),
            sessions: state.sessions.len(),
            slots: state.slots,
            opens: state.opens.count(),
            locks: state.opens.locked_ranges(),
            in_grace: self.in_grace(),
        }
    }

    /// Sorted by id. It may wait for a file system that is slow to grant a lock.
    pub fn clients(&self) -> Vec<ClientReport> {
        let mut locks = self.locks_by_client();
        let state = self.state();
        let confirmed = state.clients.iter().filter(|(_, client)| client.confirmed);
        let mut reports: Vec<_> = confirmed
            .map(|(&id, client)| ClientReport {
                id,
                name: client.name.clone(),
                address: Some(client.creator.address),
                minor_version: client.creator.minor_version,
                sessions: client.sessions.len(),
                slots: client.sessions.iter().map(|it| it.fore.max_requests as usize).sum(),
                opens: state.opens.count_of(id),
                locks: locks.remove(&id).unwrap_or_default(),
            })
            .collect();
        let absent = state.recovery.awaited().iter().filter(|(name, _)| !state.knows(name));
        reports.extend(absent.map(|(name, &id)| ClientReport {
            id,
            name: name.clone(),
            ..ClientReport::default()
        }));
        reports.sort_unstable_by_key(|report| report.id);
        reports
    }

    fn locks_by_client(&self) -> HashMap<u64, Vec<LockReport>> {
        let files = self.state().opens.locked_files();
        let mut reports = HashMap::<_, Vec<_>>::new();
        for (file, locks) in files {
            for lock in locks.lock().table().locks() {
                reports.entry(lock.owner.client).or_default().push(LockReport {
                    owner: lock.owner.name.escape_ascii().to_string(),
                    export: file.export().0,
                    fileid: file.fileid(),
                    exclusive: lock.exclusive,
                    first: lock.range.first,
                    last: lock.range.last,
                });
            }
        }
        for locks in reports.values_mut() {
            locks.sort_unstable_by_key(|lock| (lock.export, lock.fileid, lock.first));
        }
        reports
    }
}
