//! Joins the state, which touches no disk, to the stored client list and the kernel's locks and
//! leases. What may wait runs on the caller's worker, or else as a chore.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::{Duration, Instant, SystemTime};

use wirefs_store::{Disturbance, ExportId, FileId, Store};
use wirefs_sys::sync::SharedMutex;
use wirefs_transport::server::BackChannel;

use super::client_list::ClientList;
use super::state::back_channel::CallbackPath;
use super::state::common::{Common, Wake};
use super::state::holdings::Released;
use super::state::{State, Ticked};
use crate::chores::{Chores, Disk};
use crate::cluster::{Leadership, View};
use crate::file_state::{FileTable, Mirrors, Range, Urgency};

/// How long a stopping server waits for its delegations, and then for its last chores.
const STOP_WAIT: Duration = Duration::from_secs(2);
const STOP_POLL: Duration = Duration::from_millis(5);
const DOUBT_POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub lease: Duration,
    pub grace: Duration,
    pub v4_1: bool,
    pub v4_2: bool,
}

impl Settings {
    pub(super) fn announce_grace(&self, earlier_clients: &[String]) {
        if let (count @ 1.., seconds) = (earlier_clients.len(), self.grace.as_secs()) {
            tracing::info!("waiting up to {seconds} s for clients to reclaim: {count}");
        }
    }
}

pub(crate) enum Role {
    Alone,
    /// It has clients only while this member leads.
    Metadata(Arc<View>),
    /// It keeps sessions and nothing else (RFC 8881 §13.6).
    Data(Arc<View>),
}

/// Aligned, so that nothing that every call reads lies beside another's lock.
#[repr(align(128))]
pub(crate) struct Nfs4 {
    pub settings: Settings,
    pub(super) role: Role,
    /// The server's owner and scope. It comes from the state folder, not from the host's name. Each
    /// data server has its own, or clients would take them for one.
    pub(super) server_id: [u8; 16],
    pub(super) started: SystemTime,
    pub(super) state: State,
    pub mirrors: Mirrors,
    pub chores: Chores,
    /// Taken before the registry. A data server and a member that stands by have none.
    pub(super) client_list: Box<SharedMutex<Option<ClientList>>>,
    is_settling: AtomicBool,
    pub(super) is_stopping: AtomicBool,
}

impl CallbackPath for BackChannel {
    fn connection(&self) -> u64 {
        self.connection()
    }

    fn send(&self, message: Vec<u8>) -> bool {
        self.send(message)
    }
}

/// Recalls the delegations of a file that a local program has opened or changed.
pub(super) fn disturb(files: &FileTable, file: FileId, disturbance: Disturbance, now: Instant) {
    let urgency = match disturbance {
        Disturbance::Opened => Urgency::Contested,
        Disturbance::Changed => Urgency::Routine,
    };
    files.with(file, now, |state| state.recall_where(urgency, |_| true));
}

impl Nfs4 {
    /// `wake` asks for a call of [`tick`](Self::tick) ahead of the time that it last returned.
    pub fn open(
        store: &Store,
        settings: Settings,
        role: Role,
        wake: Wake,
    ) -> io::Result<Arc<Self>> {
        let (now, mut server_id) = (Instant::now(), store.server_id());
        let client_list =
            matches!(role, Role::Alone).then(|| ClientList::new(store.state_folder()));
        let earlier = client_list.as_ref().map(ClientList::load).transpose()?.unwrap_or_default();
        settings.announce_grace(&earlier);
        let files = Arc::new(FileTable::new(now));
        if let Role::Data(view) = &role {
            server_id[..8].copy_from_slice(&view.member.to_be_bytes());
        } else {
            let table = Arc::downgrade(&files);
            store.watch_leases(move |file, disturbance| {
                table.upgrade().inspect(|files| disturb(files, file, disturbance, Instant::now()));
            });
        }
        let cluster = if let Role::Metadata(view) = &role { Some(view.clone()) } else { None };
        let boot = RandomState::new().hash_one(0_u64) as u32;
        let common = Common::new(settings.lease, boot, wake).in_cluster(cluster);
        Ok(Arc::new(Self {
            settings,
            role,
            server_id,
            started: SystemTime::now(),
            state: State::new(files, common, earlier, now + settings.grace),
            mirrors: Mirrors::default(),
            chores: Chores::default(),
            client_list: SharedMutex::new(client_list).into(),
            is_settling: false.into(),
            is_stopping: false.into(),
        }))
    }

    pub fn files(&self) -> &FileTable {
        &self.state.files
    }

    /// `Some` for a cluster's metadata server.
    #[inline]
    pub(super) fn cluster(&self) -> Option<&View> {
        self.state.common.cluster.as_deref()
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Acquire)
    }

    pub fn callback_replied(&self, connection: u64, reply: &[u8]) {
        self.state.callback_replied(connection, reply, Instant::now());
    }

    pub fn connection_closed(&self, connection: u64) {
        self.state.connection_closed(connection, Instant::now());
    }

    /// Does what is due, and returns when to call it next. Like the next two, it never waits.
    pub fn tick(self: &Arc<Self>, now: Instant) -> Option<Instant> {
        if self.cluster().is_some_and(|it| matches!(it.leadership(true), Leadership::InDoubt(_))) {
            // No client can renew meanwhile, and the late tick that follows excuses them.
            return Some(now + DOUBT_POLL);
        }
        let Ticked { next, released, lapsed, is_unsettled } = self.state.tick(now);
        self.release_later(released);
        for file in lapsed {
            let nfs4 = self.clone();
            self.chores.add(Disk::Device(file.device), move || {
                let lapsed = nfs4.mirrors.with(nfs4.files(), file, now, |it| it.lapse_absent());
                lapsed.unwrap_or_else(warn_of_locks);
            });
        }
        if is_unsettled {
            self.settle_later();
        }
        next
    }

    /// Frees all that a client has, or stops waiting for it to reclaim. False if it is unknown.
    pub fn evict(self: &Arc<Self>, client: u64) -> bool {
        let known = self.state.registry().evict(client);
        self.settle_later();
        known
    }

    /// Drops the state in an export that is no longer served.
    pub fn forget_export(self: &Arc<Self>, export: ExportId) {
        let (clients, now) = (self.state.registry().clients(), Instant::now());
        for client in &clients {
            let released =
                self.state.account(client, now).release_where(|it| it.export() == export);
            self.release_later(released);
        }
    }

    /// Lets go of what ended stateids kept. It may wait for the file's disk.
    pub(super) fn release(&self, Released { file, resources, had_locks }: Released) {
        if had_locks {
            let freed =
                self.mirrors.with(self.files(), file, Instant::now(), |it| it.release(Range::ALL));
            freed.unwrap_or_else(warn_of_locks);
        }
        drop(resources);
    }

    pub(super) fn release_later(self: &Arc<Self>, released: Vec<Released>) {
        for released in released.into_iter().filter(Released::may_wait) {
            let nfs4 = self.clone();
            self.chores.add(Disk::Device(released.file.device), move || nfs4.release(released));
        }
    }

    pub(super) fn settle_later(self: &Arc<Self>) {
        if !self.is_settling.swap(true, AcqRel) {
            let nfs4 = self.clone();
            self.chores.add(Disk::StateFolder, move || {
                nfs4.is_settling.store(false, Release);
                nfs4.settle();
            });
        }
    }

    /// Stores the client list, and only then lets others have what departed clients held.
    /// Callers that arrive during a write share the next one.
    pub(super) fn settle(self: &Arc<Self>) {
        let storing = self.client_list.lock();
        let mut unsettled = self.state.take_unsettled();
        if let Some((client_list, list)) = storing.as_ref().zip(unsettled.list.take())
            && let Err(error) = client_list.save(list)
        {
            let path = client_list.path();
            tracing::error!(
                "cannot write {}: {error}; clients may lose their locks at the next restart",
                path.display()
            );
            self.state.registry().recovery.note_failed_save();
            // A list that names too many is unsafe. One that names nobody is only unkind.
            if unsettled.frees_state()
                && let Err(error) = client_list.remove()
                && error.kind() != io::ErrorKind::NotFound
            {
                tracing::error!("remove {} before the next start: {error}", path.display());
            }
        }
        drop(storing);
        self.release_later(self.state.settle(unsettled, Instant::now()));
    }

    /// Call while calls are still served. Clients then have no times left to store, and those
    /// that only had delegations have nothing to reclaim.
    pub fn recall_before_stopping(&self) {
        self.is_stopping.store(true, Release);
        let mut clients = self.state.registry().clients();
        clients.retain(|client| client.can_be_called());
        clients.iter().for_each(|client| self.state.account(client, Instant::now()).recall_all());
        wait_briefly(|| clients.iter().all(|client| client.holdings().delegation_count() == 0));
    }

    /// Call once no more calls are served.
    pub fn finish(self: &Arc<Self>) {
        self.state.withdraw_idle_clients();
        self.settle_later();
        wait_briefly(|| self.chores.are_done());
    }
}

fn wait_briefly(is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + STOP_WAIT;
    while !is_done() && Instant::now() < deadline {
        std::thread::sleep(STOP_POLL);
    }
}

fn warn_of_locks(error: wirefs_store::Error) {
    tracing::warn!("cannot release a client's byte-range locks: {error}");
}
