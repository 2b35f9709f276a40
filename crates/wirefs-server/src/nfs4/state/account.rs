//! Changes to a client's opens, locks and delegations, made in its holdings and in the table of
//! file state together (RFC 8881 §9, §10.4).

use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use wirefs_proto::nfs4::{Stateid, Status, share};
use wirefs_store::Handle;

use super::client::Client;
use super::holdings::{Delegated, Holdings, Locker, Open, Released, Resources};
use super::issued::{Issued, StateKey, StateKind, Target, serial_of};
use super::layouts::Layouts;
use crate::file_state::{
    Conflict, Delegation, DelegationKind, File, FileTable, Holder, Lock, LockOwner, Range, Share,
    Urgency,
};
use crate::nfs4::limits::{
    MAX_DELEGATIONS_PER_CLIENT, MAX_LOCKS, MAX_LOCKS_PER_CLIENT, MAX_OPENS, MAX_OPENS_PER_CLIENT,
    MAX_QUEUED_CALLBACKS,
};

/// A brief delegation is recalled once its client has paused for the first, or at the second's age.
const BURST_PAUSE: Duration = Duration::from_secs(2);
const BRIEF_DELEGATION_AGE: Duration = Duration::from_secs(30);
/// How soon an owner that waits for a local program's lock is told to ask again.
const LOCAL_LOCK_POLL: Duration = Duration::from_millis(250);

/// A delegation that the store is ready to back.
pub struct Offer {
    pub kind: DelegationKind,
    pub has_times: bool,
    /// Whether to take it back as soon as the client's burst of work is over.
    pub is_brief: bool,
    /// Whether it makes an open stateid needless (RFC 9754 §4).
    pub replaces_open: bool,
    pub is_reclaim: bool,
    pub change: u64,
    pub resources: Resources,
}

pub struct Opened {
    /// `None` if the delegation stands for it.
    pub open: Option<Stateid>,
    pub delegation: Option<Stateid>,
}

/// One client's holdings, locked.
pub struct Account<'a> {
    pub holdings: MutexGuard<'a, Holdings>,
    client: &'a Arc<Client>,
    files: &'a FileTable,
    now: Instant,
}

impl<'a> Account<'a> {
    pub fn new(client: &'a Arc<Client>, files: &'a FileTable, now: Instant) -> Self {
        Self { holdings: client.holdings(), client, files, now }
    }

    fn holder(&self) -> Arc<dyn Holder> {
        self.client.clone()
    }

    fn file<T>(&self, file: Target, step: impl FnOnce(&mut File) -> T) -> T {
        self.files.with(file.id, self.now, step)
    }

    fn issue(&self, file: Target, kind: StateKind) -> Arc<Issued> {
        Issued::new(self.client.common.new_key(), self.client.id, file, kind)
    }

    pub fn has_room_for_open(&self) -> bool {
        self.client.common.opens.clones() < MAX_OPENS
            && self.holdings.opens.len() < MAX_OPENS_PER_CLIENT
    }

    pub fn has_room_for_lock(&self) -> bool {
        self.client.common.locks.clones() < MAX_LOCKS
            && self.holdings.locks.clones() < MAX_LOCKS_PER_CLIENT
    }

    /// A client that has let a delegation be revoked gets no more until it has noticed.
    pub fn has_room_for_delegation(&self) -> bool {
        self.holdings.delegations.len() < MAX_DELEGATIONS_PER_CLIENT
            && self.holdings.revoked.is_empty()
    }

    /// Adds `wanted` to the owner's open of `file`. Takes the `offer` and the `resources` that it
    /// uses, and leaves the rest.
    pub fn open(
        &mut self,
        file: Target,
        owner: &[u8],
        wanted: Share,
        resources: &mut Resources,
        offer: &mut Option<Offer>,
    ) -> Result<Opened, Conflict<Status>> {
        if self.holdings.is_closed {
            return Err(Conflict::Lasting(Status::DeadSession));
        }
        let (holder, name) = (self.holder(), (file.handle, Arc::from(owner)));
        let known = self.holdings.by_owner.get(&name).copied();
        let old = known.map(|key| self.holdings.opens[&key].share).unwrap_or_default();
        let delegation = offer.as_ref().map(|_| self.issue(file, StateKind::Delegation));
        let (granted, needs_open) = self.file(file, |state| {
            state.check_open(holder.id(), wanted).map_err(|it| it.map(|()| Status::ShareDenied))?;
            let granted =
                offer.take_if(|it| state.can_delegate(holder.id(), it.kind, it.is_reclaim));
            if let (Some(offer), Some(issued)) = (&granted, &delegation) {
                let (holder, serial) = (holder.clone(), serial_of(&issued.key));
                state.delegate(Delegation {
                    holder,
                    serial,
                    handle: file.handle,
                    kind: offer.kind,
                });
            }
            let is_replaced = granted.as_ref().is_some_and(|offer| offer.replaces_open);
            let needs_open = !is_replaced || known.is_some() || wanted.deny != share::NONE;
            if needs_open {
                state.replace_share(&holder, old, old.union(wanted));
            }
            Ok((granted, needs_open))
        })?;
        let delegation = granted.zip(delegation).map(|(offer, it)| self.add_delegation(it, offer));
        let open = needs_open.then(|| self.add_open(file, name.1, old.union(wanted), resources));
        Ok(Opened { open, delegation })
    }

    fn add_open(
        &mut self,
        file: Target,
        owner: Arc<[u8]>,
        share: Share,
        resources: &mut Resources,
    ) -> Stateid {
        let issued = self.issue(file, StateKind::Open);
        let key = *self.holdings.by_owner.entry((file.handle, owner.clone())).or_insert(issued.key);
        let open = self.holdings.opens.entry(key).or_insert_with(|| {
            let (resources, _counted) =
                (std::mem::take(resources), self.client.common.opens.clone());
            Open { issued, owner, share, lockers: BTreeMap::new(), resources, _counted }
        });
        open.share = share;
        open.issued.set_access(share.access);
        open.issued.advance()
    }

    fn add_delegation(&mut self, issued: Arc<Issued>, offer: Offer) -> Stateid {
        let Offer { kind, has_times, change: granted_change, resources, .. } = offer;
        if kind == DelegationKind::Read {
            issued.set_access(share::READ);
        }
        let (stateid, _counted) = (issued.advance(), self.client.common.delegations.clone());
        if offer.is_brief {
            if self.holdings.brief.is_empty() {
                self.client.common.remind(self.client.id, self.now + BURST_PAUSE);
            }
            self.holdings.brief.insert(issued.key, self.now);
            self.holdings.burst_seen = Some(self.now);
        }
        let delegated = Delegated { issued, has_times, granted_change, resources, _counted };
        self.holdings.delegations.insert(stateid.other, delegated);
        stateid
    }

    pub fn downgrade(&mut self, key: &StateKey, wanted: Share) -> Result<Stateid, Status> {
        let open = self.holdings.opens.get_mut(key).ok_or(Status::BadStateid)?;
        if open.share.union(wanted) != open.share {
            return Err(Status::Inval);
        }
        let (old, issued) = (std::mem::replace(&mut open.share, wanted), open.issued.clone());
        issued.set_access(wanted.access);
        self.file(issued.file, |state| state.replace_share(&self.holder(), old, wanted));
        Ok(issued.advance())
    }

    /// Locks that are still held under the open end with it.
    pub fn close(&mut self, key: &StateKey) -> Result<Released, Status> {
        let open = self.holdings.opens.remove(key).ok_or(Status::BadStateid)?;
        let file = open.issued.file;
        open.issued.set_access(share::NONE);
        self.holdings.by_owner.remove(&(file.handle, open.owner));
        let lockers: Vec<Locker> =
            open.lockers.values().filter_map(|key| self.holdings.remove_locker(key)).collect();
        self.file(file, |state| {
            lockers.iter().for_each(|locker| state.unlock(&locker.owner, Range::ALL));
            state.replace_share(&self.holder(), open.share, Share::default());
        });
        self.end_layout_if_closed(file);
        Ok(Released { file: file.id, resources: open.resources, had_locks: !lockers.is_empty() })
    }

    /// Layouts are granted with return-on-close (§18.43.3).
    fn end_layout_if_closed(&mut self, file: Target) {
        if !self.holdings.layouts.is_empty() && !self.file(file, |it| it.is_held_by(self.client.id))
        {
            self.holdings.layouts.forget_file(&file.handle);
        }
    }

    pub fn lock_owner(&self, name: &[u8]) -> LockOwner {
        let _tallies = [self.holdings.locks.clone(), self.client.common.locks.clone()];
        LockOwner { holder: self.holder(), name: name.into(), _tallies }
    }

    /// The caller has found no conflict, and has kept others from locking since.
    pub fn lock(&mut self, open: &StateKey, lock: Lock<LockOwner>) -> Result<Stateid, Status> {
        let (file, stateid) = self.advance_locker(open, &lock.owner)?;
        self.file(file, |state| state.lock(lock));
        Ok(stateid)
    }

    pub fn unlock(&mut self, key: &StateKey, range: Range) -> Result<Stateid, Status> {
        let (open, owner) = self.holdings.locker(key)?;
        let (file, stateid) = self.advance_locker(&open, &owner)?;
        self.file(file, |state| state.unlock(&owner, range));
        Ok(stateid)
    }

    /// Moves the stateid of `owner` under `open` on, making it first if need be.
    fn advance_locker(
        &mut self,
        open: &StateKey,
        owner: &LockOwner,
    ) -> Result<(Target, Stateid), Status> {
        let Holdings { opens, lockers, .. } = &mut *self.holdings;
        let parent = opens.get_mut(open).ok_or(Status::BadStateid)?;
        let new_key = || self.client.common.new_key();
        let key = *parent.lockers.entry(owner.name.clone()).or_insert_with(new_key);
        let locker = lockers.entry(key).or_insert_with(|| {
            let kind = StateKind::Locks { open: parent.issued.clone() };
            let issued = Issued::new(key, self.client.id, parent.issued.file, kind);
            Locker { issued, open: *open, owner: owner.clone() }
        });
        Ok((locker.issued.file, locker.issued.advance()))
    }

    /// Has the owner told to ask again soon.
    pub fn poll_local_lock(&mut self, handle: Handle, owner: Arc<[u8]>) {
        if self.holdings.polling.len() < MAX_QUEUED_CALLBACKS {
            self.holdings.polling.push((handle, owner));
            self.client.common.remind(self.client.id, self.now + LOCAL_LOCK_POLL);
        }
    }

    /// FREE_STATEID. An open or a delegation counts as a lock here (§18.38.3).
    pub fn free(&mut self, key: &StateKey) -> Result<(), Status> {
        if let Some(issued) = self.holdings.revoked.remove(key) {
            issued.set_revoked(false);
            self.client.set_has_revoked_state(!self.holdings.revoked.is_empty());
            return Ok(());
        }
        let Locker { issued, owner, .. } =
            self.holdings.lockers.get(key).ok_or(Status::LocksHeld)?;
        if self.file(issued.file, |it| it.locks().locks().iter().any(|lock| lock.owner == *owner)) {
            return Err(Status::LocksHeld);
        }
        self.holdings.remove_locker(key);
        Ok(())
    }

    pub fn return_delegation(&mut self, key: &StateKey) -> Result<Released, Status> {
        let Delegated { issued, resources, .. } =
            self.holdings.delegations.remove(key).ok_or(Status::BadStateid)?;
        issued.set_access(share::NONE);
        if self.holdings.brief.remove(key).is_some() {
            self.holdings.burst_seen = Some(self.now);
        }
        self.file(issued.file, |state| state.end_delegation(self.client.id));
        self.end_layout_if_closed(issued.file);
        self.client.with_callbacks(|callbacks| callbacks.forget_recall(serial_of(key)));
        Ok(Released { file: issued.file.id, resources, had_locks: false })
    }

    pub fn revoke(&mut self, key: &StateKey) -> Option<Released> {
        let issued = self.holdings.delegation(key).ok()?.issued.clone();
        issued.set_revoked(true);
        self.holdings.revoked.insert(*key, issued);
        self.client.set_has_revoked_state(true);
        self.return_delegation(key).ok()
    }

    pub fn recall(&self, key: &StateKey) {
        if let Ok(Delegated { issued, .. }) = self.holdings.delegation(key) {
            let is_own = |it: &Delegation| it.holder.id() == self.client.id;
            self.file(issued.file, |state| state.recall_where(Urgency::Routine, is_own));
        }
    }

    pub fn recall_all(&self) {
        self.holdings.delegations.keys().for_each(|key| self.recall(key));
    }

    /// Recalls the brief delegations whose time is up, and nudges those who poll for a lock.
    pub(super) fn tick(&mut self) {
        for (handle, owner) in std::mem::take(&mut self.holdings.polling) {
            self.client.notify_lock(handle, owner, self.now);
        }
        let pause_ends = self.holdings.burst_seen.map_or(self.now, |seen| seen + BURST_PAUSE);
        while let Some((&key, &granted)) = self.holdings.brief.first_key_value() {
            let due = pause_ends.min(granted + BRIEF_DELEGATION_AGE);
            if due > self.now {
                // Not for each delegation of a long burst in turn.
                let next = due.max(self.now + BURST_PAUSE / 8);
                return self.client.common.remind(self.client.id, next);
            }
            self.holdings.brief.remove(&key);
            self.recall(&key);
        }
    }

    /// Ends the opens and delegations of the files that are `chosen`.
    pub fn release_where(&mut self, chosen: impl Fn(&Handle) -> bool) -> Vec<Released> {
        let key = |issued: &Arc<Issued>| chosen(&issued.file.handle).then_some(issued.key);
        let Holdings { opens, delegations, .. } = &*self.holdings;
        let opens: Vec<_> = opens.values().filter_map(|it| key(&it.issued)).collect();
        let delegations: Vec<_> = delegations.values().filter_map(|it| key(&it.issued)).collect();
        let mut released: Vec<_> = opens.iter().filter_map(|key| self.close(key).ok()).collect();
        released.extend(delegations.iter().filter_map(|key| self.revoke(key)));
        self.holdings.layouts.forget_where(chosen);
        released
    }

    pub(super) fn close_all(&mut self) -> Vec<Released> {
        (self.holdings.is_closed, self.holdings.layouts) = (true, Layouts::default());
        self.release_where(|_| true)
    }
}
