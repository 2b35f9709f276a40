//! The hosts that use NLM.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use rustc_hash::FxHashMap;
use tokio::sync::Semaphore;
use wirefs_store::{FileId, Handle};
use wirefs_sys::sync::SharedMutex;

use super::holdings::{Agent, Holdings};
use crate::file_state::{Holder, Tally};
use crate::nfs4::NLM_PREFIX;

const MAX_HOSTS: usize = 32_768;
const MAX_HOSTS_PER_ADDRESS: usize = 1024;
const MAX_CALLS_PER_HOST: usize = 4;
const REMEMBERED_RELEASES: usize = 256;

/// Linux numbers its processes anew for each address that it has mounted, and containers behind
/// one address differ only in their names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostKey {
    pub address: IpAddr,
    /// The address of ours that it calls, and expects to be called from.
    pub server: IpAddr,
    /// Printable ASCII.
    pub name: String,
}

impl HostKey {
    /// Its entry in the stored list of clients.
    pub fn listed(&self) -> String {
        format!("{NLM_PREFIX}{} {} {}", self.address, self.server, self.name)
    }

    pub fn from_listed(listed: &str) -> Option<Self> {
        let mut words = listed.strip_prefix(NLM_PREFIX)?.splitn(3, ' ');
        let (address, server) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        Some(Self { address, server, name: words.next()?.to_owned() })
    }
}

pub struct Host {
    pub key: HostKey,
    pub agent: Arc<dyn Holder>,
    pub tally: Tally,
    /// Whether the stored list of clients names it.
    pub is_enrolled: AtomicBool,
    /// Set once it has left the table of hosts. A call that is still running may add nothing.
    pub is_retired: AtomicBool,
    /// Its share of our outgoing calls.
    pub calls: Semaphore,
    pub state: SharedMutex<HostState>,
}

#[derive(Default)]
pub struct HostState {
    pub files: FxHashMap<FileId, (Handle, Arc<SharedMutex<Holdings>>)>,
    /// `None` for a host of the last run that has not been back.
    pub last_call: Option<Instant>,
    /// The NSM state with which it last told of a restart.
    pub restarted_as: Option<u32>,
    /// Whether the log has said that it cannot be called.
    pub was_unreachable: bool,
    releases: VecDeque<(FileId, u32, Instant)>,
}

impl HostState {
    pub fn note_release(&mut self, file: FileId, svid: u32, now: Instant) {
        self.releases.truncate(REMEMBERED_RELEASES - 1);
        self.releases.push_front((file, svid, now));
    }

    /// Whether an UNLOCK or a CANCEL has overtaken a LOCK that has waited `since` then.
    pub fn has_released(&self, file: FileId, svid: u32, since: Instant) -> bool {
        self.releases.iter().any(|&(id, owner, at)| (id, owner) == (file, svid) && at >= since)
    }
}

#[derive(Default)]
pub struct Hosts(BTreeMap<HostKey, Arc<Host>>);

impl Hosts {
    pub fn get(&self, key: &HostKey) -> Option<Arc<Host>> {
        self.0.get(key).cloned()
    }

    /// `None` at a limit.
    pub fn get_or_add(&mut self, key: HostKey, new_id: impl FnOnce() -> u64) -> Option<Arc<Host>> {
        if let Some(known) = self.get(&key) {
            return Some(known);
        }
        if self.0.len() >= MAX_HOSTS || self.at(key.address).count() >= MAX_HOSTS_PER_ADDRESS {
            return None;
        }
        let host = Host {
            key: key.clone(),
            agent: Agent::new(new_id()),
            tally: Tally::default(),
            is_enrolled: false.into(),
            is_retired: false.into(),
            calls: Semaphore::new(MAX_CALLS_PER_HOST),
            state: SharedMutex::default(),
        };
        Some(self.0.entry(key).or_insert(Arc::new(host)).clone())
    }

    pub fn at(&self, address: IpAddr) -> impl Iterator<Item = &Arc<Host>> {
        let first = HostKey { address, server: Ipv4Addr::UNSPECIFIED.into(), name: String::new() };
        self.0.range(first..).map(|(_, host)| host).take_while(move |it| it.key.address == address)
    }

    pub fn all(&self) -> Vec<Arc<Host>> {
        self.0.values().cloned().collect()
    }

    pub fn retire(&mut self, host: &Host) {
        host.is_retired.store(true, SeqCst);
        self.0.remove(&host.key);
    }

    /// Removes those that hold nothing, have no call running, and have made none `since` then.
    pub fn remove_idle(&mut self, since: Instant, mut on_removal: impl FnMut(&Host)) {
        self.0.retain(|_, host| {
            let is_unshared = Arc::strong_count(host) == 1;
            let state = host.state.lock();
            let is_idle = is_unshared && state.files.is_empty() && state.last_call < Some(since);
            if is_idle {
                on_removal(host);
            }
            !is_idle
        });
    }
}
