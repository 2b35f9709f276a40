//! What each thread remembers, so that READ and WRITE need not take the lock on all state.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use wirefs_proto::nfs4::{SessionId, Status};

use super::Nfs4;
use super::limits::MAX_REMEMBERED_PER_THREAD;
use super::namespace::Junctions;
use super::state::session::Session;
use super::state::ticket::{StateKey, Ticket};

/// One thread's reference to a session. A clone writes that thread's count, not the session's.
pub type NearSession = Arc<Arc<Session>>;

#[derive(Default)]
pub(crate) struct Local {
    pub(super) seen: Seen,
    pub(super) junctions: Junctions,
}

impl Local {
    /// Lets go of the sessions and stateids that have ended.
    pub fn sweep(&mut self) {
        self.seen.sessions.retain(|_, session| session.is_live());
        self.seen.tickets.retain(|_, ticket| ticket.is_live());
    }
}

#[derive(Default)]
pub struct Seen {
    sessions: FxHashMap<SessionId, NearSession>,
    tickets: FxHashMap<StateKey, Arc<Ticket>>,
}

impl Seen {
    #[inline]
    pub fn session(&mut self, nfs4: &Nfs4, id: SessionId) -> Result<&NearSession, Status> {
        let find = || Ok(Arc::new(nfs4.state().session(&id)?.clone()));
        let session = remember(&mut self.sessions, id, find)?;
        if session.is_live() { Ok(session) } else { Err(Status::BadSession) }
    }

    /// The ticket may be of state that has ended.
    #[inline]
    pub fn ticket(&mut self, nfs4: &Nfs4, key: StateKey) -> Result<&Ticket, Status> {
        let find = || nfs4.state().opens.ticket(&key).cloned().ok_or(Status::BadStateid);
        remember(&mut self.tickets, key, find).map(Arc::as_ref)
    }
}

#[inline]
fn remember<K: Eq + Hash, V>(
    seen: &mut FxHashMap<K, V>,
    key: K,
    find: impl FnOnce() -> Result<V, Status>,
) -> Result<&V, Status> {
    if seen.len() > MAX_REMEMBERED_PER_THREAD {
        seen.clear();
    }
    Ok(match seen.entry(key) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(unknown) => unknown.insert(find()?),
    })
}
