//! What one host has on one file, and the steps that change it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Release};
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::Notify;
use wirefs_store::{Context, FileId, Handle};
use wirefs_transport::server::Signal;

use crate::file_state::{
    Conflict, File, FileTable, Holder, Intent, Lock, LockOwner, LockWaiter, Mirror, Range, Recall,
    Share, gaps,
};

/// A host as the file table knows it. NLM has no lease, so it is never absent.
pub struct Agent {
    id: u64,
    /// Notified when a lock that was asked for through this agent may be free.
    pub wake: Notify,
    /// Whether its waiter has gone.
    pub is_dismissed: AtomicBool,
}

impl Agent {
    pub fn new(id: u64) -> Arc<Self> {
        Arc::new(Self { id, wake: Notify::new(), is_dismissed: false.into() })
    }
}

impl Holder for Agent {
    fn id(&self) -> u64 {
        self.id
    }

    fn is_absent(&self) -> bool {
        false
    }

    fn expire(&self, _: Instant) {}

    fn recall(&self, _: Recall, _: Instant) {}

    fn notify_lock(&self, _: Handle, _: Arc<[u8]>, _: Instant) {
        self.wake.notify_one();
    }
}

/// An owner's name in the table is its svid.
pub fn svid_of(owner: &LockOwner) -> u32 {
    owner.name[..].try_into().map_or(0, u32::from_be_bytes)
}

/// A blocking lock whose owner has not yet heard that it has it.
pub struct Waiter {
    pub wanted: Lock<LockOwner>,
    pub agent: Arc<Agent>,
    pub nsm_state: u32,
    /// Once it is granted: the parts that its owner did not hold before.
    pub gained: Option<Vec<Range>>,
}

#[derive(Default)]
pub struct Holdings {
    pub waiters: Vec<Waiter>,
    /// By svid: the host's NSM state at that owner's last lock.
    nsm_states: FxHashMap<u32, u32>,
    /// Of the SHARE procedure, by owner.
    reservations: BTreeMap<Vec<u8>, (Share, LockOwner)>,
    /// What the table has for all of it. A lock counts as an open, which keeps delegations away.
    share: Share,
}

pub enum Obstacle {
    /// Another's lock. A local program's has no owner.
    Lock(Lock<Option<LockOwner>>),
    /// A delegation or an absent client's state, which is being taken back.
    Passing(Signal),
}

fn obstacle<T>(lock: Lock<T>, owner: impl FnOnce(T) -> Option<LockOwner>) -> Obstacle {
    Obstacle::Lock(Lock { owner: owner(lock.owner), range: lock.range, exclusive: lock.exclusive })
}

/// The holder of a delegation keeps its locks to itself, so that is recalled first.
fn check(file: &mut File, wanted: &Lock<LockOwner>) -> Result<(), Obstacle> {
    let intent = if wanted.exclusive { Intent::Write } else { Intent::Read };
    file.recall_for(None, intent).map_err(Obstacle::Passing)?;
    file.check_lock(wanted).map_err(|conflict| match conflict {
        Conflict::Passing(signal) => Obstacle::Passing(signal),
        Conflict::Lasting(held) => obstacle(held, Some),
    })
}

/// One host's turn at one file. Nobody else adds a lock there meanwhile. End it with
/// [`finish`](Self::finish).
pub struct Visit<'a, 'm> {
    pub table: &'a FileTable,
    pub mirror: &'a mut Mirror<'m>,
    pub host: &'a Arc<dyn Holder>,
    pub holdings: &'a mut Holdings,
    pub id: FileId,
    pub handle: Handle,
    pub now: Instant,
}

impl Visit<'_, '_> {
    pub fn test(
        &mut self,
        files: &Context<'_>,
        wanted: &Lock<LockOwner>,
    ) -> wirefs_store::Result<Result<(), Obstacle>> {
        if let Err(obstacle) = self.table.with(self.id, self.now, |file| check(file, wanted)) {
            return Ok(Err(obstacle));
        }
        let local = self.mirror.test(files, &self.handle, wanted)?;
        Ok(local.map_or(Ok(()), |local| Err(obstacle(local, |()| None))))
    }

    /// Takes the lock, and returns the parts that its owner did not hold before. If a client's lock
    /// is in the way, `agent` is woken when that goes.
    pub fn lock(
        &mut self,
        files: &Context<'_>,
        wanted: &Lock<LockOwner>,
        nsm_state: u32,
        agent: Option<&Arc<Agent>>,
    ) -> wirefs_store::Result<Result<Vec<Range>, Obstacle>> {
        let checked = self.table.with(self.id, self.now, |file| {
            let checked = check(file, wanted);
            match (&checked, agent) {
                (Ok(()), _) => {
                    let share = self.holdings.share.union(share_for(wanted));
                    file.replace_share(
                        self.host,
                        std::mem::replace(&mut self.holdings.share, share),
                        share,
                    );
                }
                (Err(Obstacle::Lock(_)), Some(agent)) => {
                    let owner = LockOwner { holder: agent.clone(), ..wanted.owner.clone() };
                    let wanted = Lock { owner, range: wanted.range, exclusive: wanted.exclusive };
                    file.add_lock_waiter(LockWaiter { wanted, handle: self.handle });
                }
                _ => {}
            }
            checked
        });
        if let Err(obstacle) = checked {
            return Ok(Err(obstacle));
        }
        if let Some(local) = self.mirror.lock(files, &self.handle, wanted)? {
            return Ok(Err(obstacle(local, |()| None)));
        }
        self.holdings.nsm_states.insert(svid_of(&wanted.owner), nsm_state);
        let gained = self.unheld(&wanted.owner, wanted.range, false);
        self.table.with(self.id, self.now, |file| file.lock(wanted.clone()));
        Ok(Ok(gained))
    }

    /// The parts of `range` that `owner` does not hold, or not `exclusively`.
    pub fn unheld(&self, owner: &LockOwner, range: Range, exclusively: bool) -> Vec<Range> {
        self.table.with(self.id, self.now, |file| {
            let locks = file.locks().locks().iter();
            let own = locks.filter(|it| it.owner == *owner && it.exclusive >= exclusively);
            gaps(own.map(|it| it.range).collect(), range)
        })
    }

    pub fn unlock(&mut self, owner: &LockOwner, range: Range) -> wirefs_store::Result<()> {
        self.table.with(self.id, self.now, |file| file.unlock(owner, range));
        self.update_share();
        self.mirror.release(range)
    }

    /// Ends the waiting of those that are `chosen`, and returns them.
    pub fn dismiss(&mut self, chosen: impl Fn(&Waiter) -> bool) -> Vec<Waiter> {
        let dismissed: Vec<_> = self.holdings.waiters.extract_if(.., |it| chosen(it)).collect();
        for Waiter { agent, .. } in &dismissed {
            agent.is_dismissed.store(true, Release);
            agent.wake.notify_one();
        }
        dismissed
    }

    /// The same, and takes back what they were granted and never heard of.
    pub fn cancel(&mut self, chosen: impl Fn(&Waiter) -> bool) -> wirefs_store::Result<()> {
        for Waiter { wanted, gained, .. } in self.dismiss(chosen) {
            gained.into_iter().flatten().try_for_each(|range| self.unlock(&wanted.owner, range))?;
        }
        Ok(())
    }

    /// Frees everything but what was asked for under the NSM state `kept`.
    pub fn free(&mut self, kept: Option<u32>) -> wirefs_store::Result<()> {
        self.dismiss(|waiter| Some(waiter.nsm_state) != kept);
        self.holdings.reservations.clear();
        self.holdings.nsm_states.retain(|_, state| Some(*state) == kept);
        self.table.with(self.id, self.now, |file| {
            let is_freed = |owner: &&LockOwner| {
                owner.holder.id() == self.host.id()
                    && !self.holdings.nsm_states.contains_key(&svid_of(owner))
            };
            let owners = file.locks().locks().iter().map(|lock| &lock.owner).filter(is_freed);
            let owners: FxHashMap<_, _> = owners.map(|it| (svid_of(it), it.clone())).collect();
            owners.values().for_each(|owner| file.unlock(owner, Range::ALL));
        });
        self.update_share();
        self.mirror.release(Range::ALL)
    }

    /// Makes or replaces a reservation. `counted` keeps it within the limits on locks.
    pub fn reserve(
        &mut self,
        owner: &[u8],
        share: Share,
        counted: LockOwner,
    ) -> Result<(), Conflict<()>> {
        let Holdings { reservations, share: present, .. } = &mut *self.holdings;
        let others = reservations.iter().filter(|(name, _)| *name != owner);
        let others = others.fold(Share::default(), |sum, (_, (share, _))| sum.union(*share));
        self.table.with(self.id, self.now, |file| {
            // Neither the host's locks nor this owner's old reservation stand in its way.
            file.replace_share(self.host, *present, others);
            let checked = file.check_open(self.host.id(), share);
            *present = if checked.is_ok() { present.union(share) } else { *present };
            file.replace_share(self.host, others, *present);
            checked
        })?;
        reservations.insert(owner.to_vec(), (share, counted));
        Ok(())
    }

    pub fn unreserve(&mut self, owner: &[u8]) {
        self.holdings.reservations.remove(owner);
    }

    fn update_share(&mut self) {
        let Holdings { nsm_states, reservations, share, .. } = &mut *self.holdings;
        self.table.with(self.id, self.now, |file| {
            let own =
                file.locks().locks().iter().filter(|it| it.owner.holder.id() == self.host.id());
            let owners: FxHashSet<_> = own.clone().map(|lock| svid_of(&lock.owner)).collect();
            nsm_states.retain(|svid, _| owners.contains(svid));
            let shares = own.map(share_for).chain(reservations.values().map(|(share, _)| *share));
            let new = shares.fold(Share::default(), Share::union);
            file.replace_share(self.host, std::mem::replace(share, new), new);
        });
    }

    /// Returns whether the host still has anything here.
    pub fn finish(mut self) -> bool {
        self.update_share();
        let Holdings { waiters, reservations, share, .. } = &self.holdings;
        *share != Share::default() || !waiters.is_empty() || !reservations.is_empty()
    }
}

fn share_for(lock: &Lock<LockOwner>) -> Share {
    Share { access: if lock.exclusive { Share::WRITE } else { Share::READ }, deny: 0 }
}
