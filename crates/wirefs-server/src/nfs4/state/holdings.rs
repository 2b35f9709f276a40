//! One client's stateids, and what each keeps alive.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use wirefs_proto::nfs4::{Status, share};
use wirefs_store::{FileId, Handle, Hold, Lease};

use super::issued::{Issued, StateKey, Target};
use super::layouts::Layouts;
use crate::file_state::{LockOwner, Share, Tally};

/// What the store keeps for a stateid.
#[derive(Default)]
pub struct Resources {
    pub hold: Option<Hold>,
    pub lease: Option<Arc<Lease>>,
}

impl Resources {
    pub fn may_wait(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.may_wait_to_end())
    }
}

/// What is left to do for one file once a stateid has ended.
pub struct Released {
    pub file: FileId,
    pub resources: Resources,
    /// Whether the kernel may still have locks that the table no longer has.
    pub had_locks: bool,
}

impl Released {
    pub fn may_wait(&self) -> bool {
        self.had_locks || self.resources.may_wait()
    }
}

pub(super) struct Open {
    pub issued: Arc<Issued>,
    pub owner: Arc<[u8]>,
    pub share: Share,
    /// The lock stateids made from it, by lock-owner.
    pub lockers: BTreeMap<Arc<[u8]>, StateKey>,
    pub resources: Resources,
    pub _counted: Tally,
}

pub(super) struct Locker {
    pub issued: Arc<Issued>,
    pub open: StateKey,
    pub owner: LockOwner,
}

pub struct Delegated {
    pub issued: Arc<Issued>,
    /// Whether the client keeps the file's atime and mtime (RFC 9754 §5).
    pub has_times: bool,
    /// The change attribute that the client was given with it (RFC 8881 §10.4.3).
    pub granted_change: u64,
    pub resources: Resources,
    pub(super) _counted: Tally,
}

#[derive(Default)]
pub struct Holdings {
    /// Whether the stored client list is known to name the client.
    pub is_enrolled: bool,
    /// Whether an OPEN has begun since its lease was last looked at.
    pub has_opened: bool,
    pub layouts: Layouts,
    /// Set once the client is gone, so that a call still under way adds nothing.
    pub(super) is_closed: bool,
    pub(super) opens: FxHashMap<StateKey, Open>,
    pub(super) by_owner: HashMap<(Handle, Arc<[u8]>), StateKey>,
    pub(super) lockers: FxHashMap<StateKey, Locker>,
    pub(super) locks: Tally,
    pub(super) delegations: FxHashMap<StateKey, Delegated>,
    /// Delegations that were taken away, until the client frees their stateids.
    pub(super) revoked: FxHashMap<StateKey, Arc<Issued>>,
    /// The delegations that last only for a burst of work, and when each was granted.
    pub(super) brief: BTreeMap<StateKey, Instant>,
    /// When the client last got one of those, or gave one back unasked.
    pub(super) burst_seen: Option<Instant>,
    /// Lock-owners that wait for a local program, which tells nobody when it lets go.
    pub(super) polling: Vec<(Handle, Arc<[u8]>)>,
}

impl Holdings {
    pub fn is_empty(&self) -> bool {
        self.opens.is_empty() && self.delegations.is_empty()
    }

    pub fn open_count(&self) -> usize {
        self.opens.len()
    }

    pub fn delegation_count(&self) -> usize {
        self.delegations.len()
    }

    pub fn issued(&self, key: &StateKey) -> Option<&Arc<Issued>> {
        (self.opens.get(key).map(|open| &open.issued))
            .or_else(|| self.delegations.get(key).map(|delegated| &delegated.issued))
            .or_else(|| self.lockers.get(key).map(|locker| &locker.issued))
            .or_else(|| self.revoked.get(key))
    }

    /// This and the next three fail on any other kind of stateid.
    pub fn delegation(&self, key: &StateKey) -> Result<&Delegated, Status> {
        self.delegations.get(key).ok_or(Status::BadStateid)
    }

    pub fn access_of_open(&self, key: &StateKey) -> Result<u32, Status> {
        self.opens.get(key).map(|open| open.share.access).ok_or(Status::BadStateid)
    }

    pub fn open_has_lockers(&self, key: &StateKey) -> Result<bool, Status> {
        self.opens.get(key).map(|open| !open.lockers.is_empty()).ok_or(Status::BadStateid)
    }

    /// The open and the owner behind a lock stateid.
    pub fn locker(&self, key: &StateKey) -> Result<(StateKey, LockOwner), Status> {
        let locker = self.lockers.get(key).ok_or(Status::BadStateid)?;
        Ok((locker.open, locker.owner.clone()))
    }

    /// Each file that has a lock stateid, once.
    pub fn locked_files(&self) -> Vec<Target> {
        let files = self.lockers.values().map(|it| (it.issued.file.id, it.issued.file));
        files.collect::<BTreeMap<_, _>>().into_values().collect()
    }

    pub(super) fn remove_locker(&mut self, key: &StateKey) -> Option<Locker> {
        let locker = self.lockers.remove(key)?;
        locker.issued.set_access(share::NONE);
        if let Some(open) = self.opens.get_mut(&locker.open) {
            open.lockers.remove(&locker.owner.name);
        }
        Some(locker)
    }

    /// Gives memory back after a burst.
    pub(super) fn shrink(&mut self) {
        self.opens.shrink_to(4 * self.opens.len());
        self.by_owner.shrink_to(4 * self.by_owner.len());
        self.lockers.shrink_to(4 * self.lockers.len());
        self.delegations.shrink_to(4 * self.delegations.len());
    }
}
