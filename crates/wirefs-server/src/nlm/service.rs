//! All hosts' locks, and the ways in which they end without an UNLOCK.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::time::Instant;

use tokio::sync::{Notify, mpsc};
use wirefs_store::{ExportId, FileId, Handle, Store};
use wirefs_sys::sync::SharedMutex;

use super::holdings::{Visit, svid_of};
use super::hosts::{Host, HostKey, Hosts};
use super::outgoing::Outgoing;
use crate::access::Access;
use crate::chores::Disk;
use crate::file_state::{LockOwner, Tally};
use crate::nfs4::{
    ClientReport, LockReport, MAX_LOCKS, MAX_LOCKS_PER_CLIENT, MAX_LOCKS_PER_FILE, Nfs4,
};

pub(super) type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

pub(crate) struct Nlm {
    /// It has the file table and the grace period.
    pub(super) nfs4: Arc<Nfs4>,
    pub(super) access: Arc<Access>,
    pub(super) store: Store,
    pub(super) outgoing: Outgoing,
    /// Taken before the NFSv4 registry.
    pub(super) hosts: SharedMutex<Hosts>,
    pub(super) host_enrolled: Notify,
    /// For the keeper's thread. Each is a waiter's or a host's, so their limits bound these.
    pub(super) tasks: mpsc::UnboundedSender<Task>,
    pub(super) new_tasks: SharedMutex<Option<mpsc::UnboundedReceiver<Task>>>,
    tally: Tally,
}

impl Nlm {
    pub fn new(nfs4: Arc<Nfs4>, access: Arc<Access>, store: Store, portmapper: u16) -> Arc<Self> {
        let (tasks, new_tasks) = mpsc::unbounded_channel();
        Arc::new(Self {
            nfs4,
            access,
            store,
            outgoing: Outgoing::new(portmapper),
            hosts: SharedMutex::default(),
            host_enrolled: Notify::new(),
            tasks,
            new_tasks: SharedMutex::new(Some(new_tasks)),
            tally: Tally::default(),
        })
    }

    /// `None` at a limit.
    pub(super) fn host(&self, key: HostKey) -> Option<Arc<Host>> {
        self.hosts.lock().get_or_add(key, || self.nfs4.new_holder_id())
    }

    /// Call before the host gets anything. It may wait for the state folder.
    pub(super) fn enrol(&self, host: &Host) {
        if !host.is_enrolled.load(Acquire) {
            self.nfs4.enrol_host(&host.key.listed());
            host.is_enrolled.store(true, Release);
            self.host_enrolled.notify_one();
        }
    }

    pub(super) fn owner(&self, host: &Host, svid: u32) -> LockOwner {
        let _tallies = [host.tally.clone(), self.tally.clone()];
        LockOwner { holder: host.agent.clone(), name: svid.to_be_bytes().into(), _tallies }
    }

    pub(super) fn has_room(&self, host: &Host, file: FileId) -> bool {
        let on_file = self.nfs4.files().with(file, Instant::now(), |it| it.locks().locks().len());
        on_file < MAX_LOCKS_PER_FILE
            && host.tally.clones() < MAX_LOCKS_PER_CLIENT
            && self.tally.clones() < MAX_LOCKS
    }

    /// It may wait for the file's disk.
    pub(super) fn visit<T>(
        &self,
        host: &Host,
        (id, handle): (FileId, Handle),
        step: impl FnOnce(&mut Visit<'_, '_>) -> T,
    ) -> T {
        let (table, now) = (self.nfs4.files(), Instant::now());
        self.nfs4.mirrors.with(table, id, now, |mirror| {
            let shared =
                host.state.lock().files.entry(id).or_insert((handle, Arc::default())).1.clone();
            let holdings = &mut *shared.lock();
            let mut visit = Visit { table, mirror, host: &host.agent, holdings, id, handle, now };
            let result = step(&mut visit);
            if host.is_retired.load(SeqCst) {
                visit.free(None).unwrap_or_else(|error| warn_of_locks(host, error));
            }
            if !visit.finish() {
                host.state.lock().files.remove(&id);
            }
            result
        })
    }

    /// Frees the host's locks on the `chosen` files, but for those of the NSM state `kept`.
    fn free_later(
        self: &Arc<Self>,
        host: &Arc<Host>,
        chosen: impl Fn(&Handle) -> bool,
        kept: Option<u32>,
    ) {
        for file in files_of(host).into_iter().filter(|(_, handle)| chosen(handle)) {
            let (nlm, host) = (self.clone(), host.clone());
            self.nfs4.chores.add(Disk::Device(file.0.device), move || {
                nlm.visit(&host, file, |it| it.free(kept))
                    .unwrap_or_else(|error| warn_of_locks(&host, error));
            });
        }
    }

    /// A notice is believed only of the address that sends it. Among several hosts there, its
    /// `name` picks one if it can.
    pub(super) fn host_restarted(
        self: &Arc<Self>,
        address: IpAddr,
        name: &[u8],
        state: Option<u32>,
    ) {
        let short = |name: &str| name.split('.').next().map(str::to_ascii_lowercase);
        let name = short(&name.escape_ascii().to_string());
        let mut hosts: Vec<_> = self.hosts.lock().at(address).cloned().collect();
        if hosts.iter().any(|host| short(&host.key.name) == name) {
            hosts.retain(|host| short(&host.key.name) == name);
        }
        for host in hosts {
            // sm-notify sends each notice twice, and the host may have new locks by then.
            let before = std::mem::replace(&mut host.state.lock().restarted_as, state);
            if state.is_none() || before != state {
                tracing::info!(
                    "\"{}\" at {address} has restarted; freeing its locks",
                    host.key.name
                );
                self.nfs4.stop_awaiting_host(&host.key.listed(), host.is_enrolled.load(Acquire));
                self.free_later(&host, |_| true, state);
            }
        }
    }

    /// Frees all that a host has, or stops waiting for it to reclaim. False if it is unknown.
    pub fn evict(self: &Arc<Self>, id: u64) -> bool {
        let hosts = self.hosts.lock().all();
        let Some(host) = hosts.iter().find(|host| host.agent.id() == id) else { return false };
        self.nfs4.forget_host(&host.key.listed());
        self.hosts.lock().retire(host);
        self.free_later(host, |_| true, None);
        true
    }

    /// For a member that leads no more, and no longer writes the list of clients. It may wait.
    pub fn end_term(&self) {
        let hosts = self.hosts.lock().all();
        for host in hosts {
            self.hosts.lock().retire(&host);
            files_of(&host).into_iter().for_each(|file| self.visit(&host, file, |_| {}));
        }
    }

    /// Drops the locks in exports that are no longer served.
    pub fn forget_exports(self: &Arc<Self>, is_gone: impl Fn(ExportId) -> bool) {
        let hosts = self.hosts.lock().all();
        hosts.iter().for_each(|host| self.free_later(host, |it| is_gone(it.export()), None));
    }

    /// The next run does not wait for hosts that hold nothing, and have made no call `since` then.
    pub fn withdraw_idle_hosts(&self, since: Instant) {
        self.hosts.lock().remove_idle(since, |host| self.nfs4.withdraw_host(&host.key.listed()));
    }

    /// The hosts that hold or wait for something, and those that may still reclaim.
    pub fn clients(&self) -> Vec<ClientReport> {
        let (hosts, awaited) = (self.hosts.lock().all(), self.nfs4.awaited_hosts());
        let report = |host: &Arc<Host>| {
            let (files, is_back) = (files_of(host), host.state.lock().last_call.is_some());
            (!files.is_empty() || awaited.binary_search(&host.key.listed()).is_ok()).then(|| {
                ClientReport {
                    id: host.agent.id(),
                    name: host.key.name.clone(),
                    address: Some((host.key.address, 0).into()),
                    is_nlm: true,
                    is_absent: !is_back,
                    locks: files.into_iter().flat_map(|file| self.locks_of(host, file)).collect(),
                    ..ClientReport::default()
                }
            })
        };
        hosts.iter().filter_map(report).collect()
    }

    fn locks_of(&self, host: &Host, (id, handle): (FileId, Handle)) -> Vec<LockReport> {
        self.nfs4.files().with(id, Instant::now(), |file| {
            let own =
                file.locks().locks().iter().filter(|it| it.owner.holder.id() == host.agent.id());
            own.map(|lock| LockReport::new(svid_of(&lock.owner).to_string(), &handle, lock))
                .collect()
        })
    }
}

fn files_of(host: &Host) -> Vec<(FileId, Handle)> {
    host.state.lock().files.iter().map(|(id, (handle, _))| (*id, *handle)).collect()
}

pub(super) fn warn_of_locks(host: &Host, error: wirefs_store::Error) {
    tracing::warn!("cannot release the locks of {}: {error}", host.key.address);
}
