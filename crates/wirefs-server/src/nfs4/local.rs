//! What each thread remembers, so that READ and WRITE need take no lock that others take.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use wirefs_proto::nfs4::{SessionId, Status};

use super::limits::MAX_REMEMBERED_PER_THREAD;
use super::namespace::Junctions;
use super::state::State;
use super::state::client::Client;
use super::state::issued::{Issued, StateKey};
use super::state::session::Session;
use crate::cluster::Fence;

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
        self.seen.stateids.retain(|_, issued| issued.is_live());
    }
}

#[derive(Default)]
pub struct Seen {
    pub fence: Arc<Fence>,
    sessions: FxHashMap<SessionId, NearSession>,
    stateids: FxHashMap<StateKey, Arc<Issued>>,
}

impl Seen {
    #[inline]
    pub fn session(&mut self, state: &State, id: SessionId) -> Result<&NearSession, Status> {
        let find = || Ok(Arc::new(state.registry().session(&id)?.clone()));
        let session = remember(&mut self.sessions, id, find)?;
        if session.is_live() { Ok(session) } else { Err(Status::BadSession) }
    }

    /// It may be of state that has ended, or of another client.
    #[inline]
    pub fn issued(&mut self, client: &Client, key: StateKey) -> Result<&Arc<Issued>, Status> {
        let find = || client.holdings().issued(&key).cloned().ok_or(Status::BadStateid);
        remember(&mut self.stateids, key, find)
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
