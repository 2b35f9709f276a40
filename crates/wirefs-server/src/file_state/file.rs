//! The rules of one file: which opens, locks and delegations may stand together, and whom to tell
//! when they cannot (RFC 8881 §9, §10.4).

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use wirefs_store::Handle;
use wirefs_transport::server::Signal;

use super::holder::{DelegationKind, Holder, LockOwner, Recall, Urgency};
use super::lock_table::{Lock, LockTable, Range};
use super::shares::{Share, Shares};

/// Past this, the oldest waiter is told to try again.
const MAX_LOCK_WAITERS: usize = 16_384;

/// What a call is about to do to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    /// Read its attributes.
    Inspect,
    Read,
    /// Change its names or attributes, or open it for writing.
    Alter,
    /// Change its data, which the kernel allows under no read lease, not even the caller's own.
    Write,
}

pub enum Conflict<T> {
    /// What is in the way is being taken back. The signal is raised when it is worth asking again.
    Passing(Signal),
    Lasting(T),
}

impl<T> Conflict<T> {
    pub fn map<U>(self, describe: impl FnOnce(T) -> U) -> Conflict<U> {
        match self {
            Self::Passing(signal) => Conflict::Passing(signal),
            Self::Lasting(obstacle) => Conflict::Lasting(describe(obstacle)),
        }
    }
}

pub struct Delegation {
    pub holder: Arc<dyn Holder>,
    pub serial: u64,
    pub handle: Handle,
    pub kind: DelegationKind,
}

impl Delegation {
    fn conflicts_with(&self, actor: Option<u64>, intent: Intent) -> bool {
        match (self.kind, actor == Some(self.holder.id())) {
            (DelegationKind::Write, is_own) => !is_own,
            (DelegationKind::Read, true) => intent == Intent::Write,
            (DelegationKind::Read, false) => matches!(intent, Intent::Alter | Intent::Write),
        }
    }
}

/// An owner that was denied a lock, and is to be told when it may be free.
pub struct LockWaiter {
    pub wanted: Lock<LockOwner>,
    pub handle: Handle,
}

/// Something to do once the file is no longer locked.
pub(super) enum Notice {
    Resume(Signal),
    Expire(Arc<dyn Holder>),
    Recall(Arc<dyn Holder>, Recall),
    LockFreed(LockWaiter),
}

#[derive(Default)]
pub struct File {
    shares: Shares,
    locks: LockTable<LockOwner>,
    lock_waiters: VecDeque<LockWaiter>,
    /// By holder. A write delegation is the only one.
    delegations: BTreeMap<u64, (Delegation, Option<Urgency>)>,
    /// What suspended calls wait for.
    next_release: Option<Signal>,
    pub(super) notices: Vec<Notice>,
}

impl File {
    pub(super) fn is_unused(&self) -> bool {
        self.shares.union() == Share::default()
            && self.locks.locks().is_empty()
            && self.delegations.is_empty()
    }

    /// Whether reading, and whether changing, can meet a conflict here.
    pub(super) fn restrictions(&self) -> [bool; 2] {
        let deny = self.shares.union().deny;
        [
            deny & Share::READ != 0 || self.write_delegation().is_some(),
            deny & Share::WRITE != 0 || !self.delegations.is_empty(),
        ]
    }

    /// A signal that is raised when anything here is next released.
    pub fn next_release(&mut self) -> Signal {
        self.next_release.get_or_insert_default().clone()
    }

    /// Has all who wait here ask again, as far as `range` concerns them.
    pub fn wake_waiters(&mut self, range: Range) {
        self.resume_calls();
        let (told, others): (VecDeque<_>, _) = std::mem::take(&mut self.lock_waiters)
            .into_iter()
            .partition(|waiter| waiter.wanted.range.overlaps(range));
        self.lock_waiters = others;
        self.notices.extend(told.into_iter().map(Notice::LockFreed));
    }

    fn resume_calls(&mut self) {
        self.notices.extend(self.next_release.take().map(Notice::Resume));
    }

    /// Absent holders give way, but only if that clears the way.
    fn displace<T>(&mut self, holders: Vec<Arc<dyn Holder>>) -> Result<(), Conflict<T>> {
        if holders.is_empty() {
            return Ok(());
        }
        self.notices.extend(holders.into_iter().map(Notice::Expire));
        Err(Conflict::Passing(self.next_release()))
    }

    pub fn shares(&self) -> Share {
        self.shares.union()
    }

    pub fn check_share(&mut self, wanted: Share) -> Result<(), Conflict<()>> {
        if self.shares.in_the_way_of(wanted).any(|holder| !holder.is_absent()) {
            return Err(Conflict::Lasting(()));
        }
        self.displace(self.shares.in_the_way_of(wanted).cloned().collect())
    }

    /// Whether `actor` may open the file now. Recalls what stands in the way.
    pub fn check_open(&mut self, actor: u64, wanted: Share) -> Result<(), Conflict<()>> {
        self.check_share(wanted)?;
        // The holder of a read delegation may have opens that the server has not seen.
        let alters = wanted.access & Share::WRITE != 0 || wanted.deny & Share::READ != 0;
        let intent = if alters { Intent::Alter } else { Intent::Read };
        self.recall_for(Some(actor), intent).map_err(Conflict::Passing)
    }

    /// The caller has found no conflict.
    pub fn replace_share(&mut self, holder: &Arc<dyn Holder>, old: Share, new: Share) {
        self.shares.replace(holder, old, new);
        if old.union(new) != new {
            self.resume_calls();
        }
    }

    /// Whether a holder other than `holder` has the file open for writing.
    pub fn has_other_writers(&self, holder: u64) -> bool {
        let no_writers = Share { access: 0, deny: Share::WRITE };
        self.shares.in_the_way_of(no_writers).any(|other| other.id() != holder)
    }

    pub fn is_held_by(&self, holder: u64) -> bool {
        self.delegations.contains_key(&holder) || self.access_of(holder) != 0
    }

    /// What all of a holder's opens allow together.
    pub fn access_of(&self, holder: u64) -> u32 {
        self.shares.access_of(holder)
    }

    pub fn locks(&self) -> &LockTable<LockOwner> {
        &self.locks
    }

    pub fn check_lock(
        &mut self,
        wanted: &Lock<LockOwner>,
    ) -> Result<(), Conflict<Lock<LockOwner>>> {
        if let Some(held) = self.locks.conflicts(wanted).find(|it| !it.owner.holder.is_absent()) {
            return Err(Conflict::Lasting(held.clone()));
        }
        self.displace(self.locks.conflicts(wanted).map(|it| it.owner.holder.clone()).collect())
    }

    /// The caller has found no conflict.
    pub fn lock(&mut self, lock: Lock<LockOwner>) {
        self.lock_waiters.retain(|waiter| waiter.wanted != lock);
        let (range, may_downgrade) = (lock.range, !lock.exclusive);
        let frees = may_downgrade && self.locks.holds_exclusively(&lock.owner, range);
        self.locks.insert(lock);
        if frees {
            self.wake_waiters(range);
        }
    }

    pub fn unlock(&mut self, owner: &LockOwner, range: Range) {
        if self.locks.remove(owner, range) {
            self.wake_waiters(range);
        }
    }

    pub fn add_lock_waiter(&mut self, waiter: LockWaiter) {
        self.lock_waiters.retain(|known| known.wanted != waiter.wanted);
        if self.lock_waiters.len() >= MAX_LOCK_WAITERS {
            self.notices.extend(self.lock_waiters.pop_front().map(Notice::LockFreed));
        }
        self.lock_waiters.push_back(waiter);
    }

    pub fn delegation_of(&self, holder: u64) -> Option<&Delegation> {
        self.delegations.get(&holder).map(|(delegation, _)| delegation)
    }

    pub fn is_recalled_from(&self, holder: u64) -> bool {
        self.delegations.get(&holder).is_some_and(|(_, recall)| recall.is_some())
    }

    pub fn write_delegation(&self) -> Option<&Delegation> {
        let (_, (first, _)) = self.delegations.first_key_value()?;
        (first.kind == DelegationKind::Write).then_some(first)
    }

    /// Whether nothing stands against a new delegation. The holder's own opens do, unless it
    /// `reclaims`: their I/O may be under way, and would break the lease behind the delegation.
    pub fn can_delegate(&self, holder: u64, kind: DelegationKind, reclaims: bool) -> bool {
        let excluded = match kind {
            DelegationKind::Read => Share { access: Share::READ, deny: Share::WRITE },
            DelegationKind::Write => Share { access: 0, deny: Share::READ | Share::WRITE },
        };
        // Recalls go to all holders at once, or to a sole writer, so the first speaks for all.
        let joins_others = self.delegations.first_key_value().is_none_or(|(_, (first, recall))| {
            (kind, first.kind, *recall) == (DelegationKind::Read, DelegationKind::Read, None)
        });
        joins_others
            && self.next_release.is_none()
            && !self.delegations.contains_key(&holder)
            && self.shares.in_the_way_of(excluded).all(|other| reclaims && other.id() == holder)
    }

    pub fn delegate(&mut self, delegation: Delegation) {
        self.delegations.insert(delegation.holder.id(), (delegation, None));
    }

    pub fn end_delegation(&mut self, holder: u64) {
        // With thousands of readers, the writer is woken once and not for each.
        if self.delegations.remove(&holder).is_some() && self.delegations.len() <= 1 {
            self.resume_calls();
        }
    }

    /// Recalls the delegations that forbid `intent`. The signal is raised when they are back.
    pub fn recall_for(&mut self, actor: Option<u64>, intent: Intent) -> Result<(), Signal> {
        let only_reads = matches!(intent, Intent::Inspect | Intent::Read);
        if only_reads && self.write_delegation().is_none() {
            return Ok(());
        }
        let urgency = if intent == Intent::Inspect { Urgency::Routine } else { Urgency::Contested };
        if self.recall_where(urgency, |delegation| delegation.conflicts_with(actor, intent)) {
            Err(self.next_release())
        } else {
            Ok(())
        }
    }

    /// Returns whether any was `chosen`.
    pub fn recall_where(&mut self, urgency: Urgency, chosen: impl Fn(&Delegation) -> bool) -> bool {
        let mut any = false;
        for (delegation, recalled) in self.delegations.values_mut().filter(|(it, _)| chosen(it)) {
            any = true;
            if *recalled < Some(urgency) {
                *recalled = Some(urgency);
                let Delegation { serial, handle, .. } = *delegation;
                let recall = Recall { serial, handle, urgency };
                self.notices.push(Notice::Recall(delegation.holder.clone(), recall));
            }
        }
        any
    }

    /// Tells those who are left, since nothing remains to wait for.
    pub(super) fn close(&mut self) {
        self.wake_waiters(Range::ALL);
    }
}

impl Notice {
    pub(super) fn deliver(self, now: Instant) {
        match self {
            Self::Resume(signal) => signal.raise(),
            Self::Expire(holder) => holder.expire(now),
            Self::Recall(holder, recall) => holder.recall(recall, now),
            Self::LockFreed(LockWaiter { wanted: Lock { owner, .. }, handle }) => {
                owner.holder.notify_lock(handle, owner.name.clone(), now);
            }
        }
    }
}
