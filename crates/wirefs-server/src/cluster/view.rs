//! What calls know of the cluster, and what they ask of it. Nothing here waits.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use rustc_hash::FxHashSet;
use rustix::time::{ClockId, clock_gettime};
use wirefs_sys::sync::SharedMutex;
use wirefs_transport::server::Signal;

use super::records::{MemberId, Rail, Revision, Roster, Standing};

/// This clock also runs while the host is suspended.
#[inline]
pub(super) fn uptime_ms() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

/// The data servers of new layouts. It never changes: another takes its place.
#[derive(Debug)]
pub struct Striping {
    pub generation: Revision,
    pub servers: Vec<(MemberId, Vec<Rail>)>,
}

/// Which layouts this member's data server honours.
#[derive(Debug, Default)]
pub struct Fence {
    pub revision: Revision,
    /// `None` if it honours none.
    since: Option<Revision>,
    fenced: FxHashSet<u64>,
}

impl Fence {
    #[inline]
    pub fn admits(&self, generation: Revision, grantee: u64) -> bool {
        self.since.is_some_and(|since| generation >= since) && !self.fenced.contains(&grantee)
    }
}

pub enum Leadership {
    Held,
    /// It may return or end. The signal is raised when that is known.
    InDoubt(Signal),
    Elsewhere,
}

/// Stands for a request to fence, until every member enforces it.
pub type Ticket = u64;

#[derive(Default)]
struct FenceRequests {
    grantees: Vec<u64>,
    last_ticket: Ticket,
}

#[derive(Default)]
pub struct View {
    pub member: MemberId,
    /// Times as of [`uptime_ms`]. The first is 0 unless it has begun a term.
    leads_until: AtomicU64,
    serves_data_until: AtomicU64,
    is_handing_over: AtomicBool,
    next_round: SharedMutex<Signal>,
    fence_revision: AtomicU64,
    fence: SharedMutex<Arc<Fence>>,
    requests: SharedMutex<FenceRequests>,
    enforced: AtomicU64,
    /// The last is for new layouts. Each layout keeps a clone of its own.
    stripings: SharedMutex<Vec<Arc<Striping>>>,
    roster: SharedMutex<Arc<Roster>>,
    is_draining: AtomicBool,
    is_stopping: AtomicBool,
    thread: OnceLock<Thread>,
}

impl View {
    pub fn new() -> Self {
        Self { member: RandomState::new().hash_one(0_u64).max(1), ..Self::default() }
    }

    /// Whether no other member can have begun to lead.
    #[inline]
    pub fn leads(&self) -> bool {
        uptime_ms() < self.leads_until.load(Acquire)
    }

    /// During a handover, only the calls that have begun go on.
    #[inline]
    pub fn leadership(&self, has_begun: bool) -> Leadership {
        if self.leads() && (has_begun || !self.is_handing_over.load(Acquire)) {
            return Leadership::Held;
        }
        let next_round = self.next_round.lock().clone();
        match self.leads_until.load(Acquire) {
            0 => Leadership::Elsewhere,
            _ => Leadership::InDoubt(next_round),
        }
    }

    /// `None` if this member has not seen the cluster's folder lately. `known` is a thread's copy.
    #[inline]
    pub fn fence<'a>(&self, known: &'a mut Arc<Fence>) -> Option<&'a Fence> {
        let is_fresh = uptime_ms() < self.serves_data_until.load(Acquire);
        if known.revision != self.fence_revision.load(Acquire) {
            *known = self.fence.lock().clone();
        }
        is_fresh.then_some(known)
    }

    /// Has the layouts of `grantee` refused, and in any case those of earlier terms.
    pub fn request_fence(&self, grantee: Option<u64>) -> Ticket {
        let mut requests = self.requests.lock();
        requests.grantees.extend(grantee);
        requests.last_ticket += 1;
        self.wake();
        requests.last_ticket
    }

    pub fn is_enforced(&self, ticket: Ticket) -> bool {
        self.enforced.load(Acquire) >= ticket
    }

    pub fn striping(&self) -> Option<Arc<Striping>> {
        self.stripings.lock().last().cloned()
    }

    pub fn striping_of(&self, generation: Revision) -> Option<Arc<Striping>> {
        self.stripings.lock().iter().find(|it| it.generation == generation).cloned()
    }

    pub fn roster(&self) -> Arc<Roster> {
        self.roster.lock().clone()
    }

    /// Whether the striping is about to gain a member.
    pub fn is_growing(&self) -> bool {
        self.roster().members.iter().any(|member| member.standing == Standing::Joining)
    }

    pub(super) fn has_successor(&self) -> bool {
        let roster = self.roster();
        // Between two leaders nobody is listed, and one has been found already.
        roster.members.is_empty() && self.is_draining()
            || roster.members.iter().any(|it| it.id != self.member && it.standing.is_available())
    }

    pub(super) fn is_drained(&self) -> bool {
        let roster = self.roster();
        let is_listed_so =
            roster.member(self.member).map(|it| it.standing) == Some(Standing::Drained);
        is_listed_so && roster.leader != self.member
    }

    pub(super) fn is_draining(&self) -> bool {
        self.is_draining.load(Acquire)
    }

    pub(super) fn set_draining(&self, is_draining: bool) {
        if self.is_draining() != is_draining {
            self.is_draining.store(is_draining, Release);
            self.wake();
        }
    }

    pub(super) fn stop(&self) {
        self.is_stopping.store(true, Release);
        self.wake();
    }

    fn wake(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }

    /// For the member's thread: sleeps until it is needed. False if it is to stop.
    pub(super) fn sleep(&self, limit: Duration) -> bool {
        self.thread.get_or_init(std::thread::current);
        if !self.is_stopping.load(Acquire) {
            std::thread::park_timeout(limit);
        }
        !self.is_stopping.load(Acquire)
    }

    /// The fence comes first, so that whoever finds the time extended finds the new fence too.
    pub(super) fn follow(&self, roster: Roster, until_ms: u64) {
        if roster.revision != self.fence_revision.load(Acquire) {
            let own = roster.member(self.member).filter(|own| own.standing.serves_data());
            let (revision, fenced) = (roster.revision, roster.fenced.iter().copied().collect());
            *self.fence.lock() =
                Arc::new(Fence { revision, since: own.map(|it| it.since), fenced });
            self.fence_revision.store(revision, Release);
        }
        self.serves_data_until.store(until_ms, Release);
        *self.roster.lock() = Arc::new(roster);
    }

    pub(super) fn lead_until(&self, until_ms: u64, is_handing_over: bool) {
        self.is_handing_over.store(is_handing_over, Release);
        self.leads_until.store(until_ms, Release);
        std::mem::take(&mut *self.next_round.lock()).raise();
    }

    pub(super) fn take_fence_requests(&self) -> (Vec<u64>, Ticket) {
        let mut requests = self.requests.lock();
        (std::mem::take(&mut requests.grantees), requests.last_ticket)
    }

    pub(super) fn set_enforced(&self, ticket: Ticket) {
        self.enforced.store(ticket, Release);
    }

    pub(super) fn add_striping(&self, striping: Striping) {
        self.stripings.lock().push(Arc::new(striping));
    }

    /// Forgets the old stripings that no layout has any more. False if there is none.
    pub(super) fn retire_stripings(&self) -> bool {
        let mut stripings = self.stripings.lock();
        let (count, newest) = (stripings.len(), stripings.last().map(|it| it.generation));
        stripings.retain(|it| Some(it.generation) == newest || Arc::strong_count(it) > 1);
        stripings.len() < count
    }

    pub(super) fn clear_stripings(&self) {
        self.stripings.lock().clear();
    }

    pub(super) fn is_in_a_striping(&self, id: MemberId) -> bool {
        self.stripings.lock().iter().any(|it| it.servers.iter().any(|server| server.0 == id))
    }
}
