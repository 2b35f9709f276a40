//! NFSv4.1 and NFSv4.2.
//!
//! [`compound`] runs a call's operations, which are in [`ops`]. They reach files through
//! [`caller`] and [`namespace`], and clients, opens and locks through [`state`].

mod attributes;
mod caller;
mod compound;
mod limits;
mod local;
mod namespace;
mod ops;
mod report;
mod state;
mod stop;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant, SystemTime};

use wirefs_store::{ExportId, Store};
use wirefs_sys::sync::SharedMutex;

pub(crate) use compound::{Arrived, Progress};
pub(crate) use local::Local;
pub(crate) use report::ClientReport;
use state::client_list::ClientList;
use state::file_locks::Tally;
use state::opens::{LockStake, Opens};
use state::{State, Unsettled};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub lease: Duration,
    pub grace: Duration,
    pub v4_1: bool,
    pub v4_2: bool,
}

/// Aligned, like what is in it, so that nothing that every call reads lies beside a lock.
#[repr(align(128))]
pub(crate) struct Nfs4 {
    settings: Settings,
    /// The server's owner and scope. It comes from the state folder, not from the host's name.
    server_id: [u8; 16],
    started: SystemTime,
    wake: Arc<dyn Fn() + Send + Sync>,
    /// Copies of two facts in `state`, so that I/O need not take its lock.
    in_grace: AtomicBool,
    any_open_denies: AtomicBool,
    shared: Shared,
}

#[repr(align(128))]
struct Shared {
    /// Never held while waiting. Taken after `client_list` and after a file's locks.
    state: SharedMutex<State>,
    client_list: SharedMutex<ClientList>,
    /// Cloned by each LOCK while it waits.
    waiting_locks: Tally,
}

impl Nfs4 {
    /// `wake` asks for a call of [`tick`](Self::tick) ahead of the time that it last returned.
    pub fn open(
        store: &Store,
        settings: Settings,
        wake: Arc<dyn Fn() + Send + Sync>,
    ) -> io::Result<Self> {
        let client_list = ClientList::new(store.state_folder());
        let earlier = client_list.load()?;
        let in_grace = !earlier.is_empty();
        if in_grace {
            let (count, seconds) = (earlier.len(), settings.grace.as_secs());
            tracing::info!("waiting up to {seconds} s for NFSv4 clients to reclaim: {count}");
        }
        let state = State::new(earlier, settings.lease, Instant::now() + settings.grace);
        Ok(Self {
            settings,
            server_id: store.server_id(),
            started: SystemTime::now(),
            wake,
            in_grace: in_grace.into(),
            any_open_denies: false.into(),
            shared: Shared {
                state: SharedMutex::new(state),
                client_list: SharedMutex::new(client_list),
                waiting_locks: Tally::default(),
            },
        })
    }

    /// Ends the leases and the grace period that are over, and returns when to call it next.
    /// It may wait for a disk, as `evict` and `forget_export` may.
    pub fn tick(&self, now: Instant) -> Option<Instant> {
        let next = self.state().tick(now);
        self.settle();
        self.state().opens.shrink();
        next
    }

    /// Frees all that a client has, or stops waiting for it to reclaim. False if it is unknown.
    pub fn evict(&self, client: u64) -> bool {
        let known = self.state().evict(client);
        self.settle();
        known
    }

    /// Drops the opens and locks in an export that is no longer served.
    pub fn forget_export(&self, export: ExportId) {
        let stakes = self.change_opens(&mut self.state(), |opens| opens.close_export(export));
        stakes.into_iter().for_each(LockStake::release);
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.shared.state.lock()
    }

    #[inline]
    fn in_grace(&self) -> bool {
        self.in_grace.load(Acquire)
    }

    #[inline]
    fn any_open_denies(&self) -> bool {
        self.any_open_denies.load(Acquire)
    }

    /// For every change that may touch a share reservation.
    fn change_opens<T>(&self, state: &mut State, change: impl FnOnce(&mut Opens) -> T) -> T {
        let result = change(&mut state.opens);
        if self.any_open_denies() != state.opens.any_denies() {
            self.any_open_denies.store(state.opens.any_denies(), Release);
        }
        result
    }

    /// Stores the client list, and only then lets others have what departed clients held.
    /// Callers that arrive during a write share the next one.
    fn settle(&self) {
        let client_list = self.shared.client_list.lock();
        let Unsettled { list, departed, ends_grace } = self.state().take_unsettled();
        if let Some(Err(error)) = list.map(|list| client_list.save(list)) {
            let path = client_list.path();
            tracing::error!(
                "cannot write {}: {error}; clients may lose their locks at the next restart",
                path.display()
            );
            self.state().recovery.mark_unsaved();
            // A list that names too many is unsafe. One that names nobody is only unkind.
            if (ends_grace || !departed.is_empty())
                && let Err(error) = client_list.remove()
                && error.kind() != io::ErrorKind::NotFound
            {
                tracing::error!("remove {} before the next start: {error}", path.display());
            }
        }
        if ends_grace {
            self.state().recovery.end_grace();
            self.in_grace.store(false, Release);
            tracing::info!("the grace period is over");
        }
        let close = |id| self.change_opens(&mut self.state(), |opens| opens.close_client(id));
        let stakes: Vec<LockStake> = departed.into_iter().flat_map(close).collect();
        drop(client_list);
        stakes.into_iter().for_each(LockStake::release);
    }
}
