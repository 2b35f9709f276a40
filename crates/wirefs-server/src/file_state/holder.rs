//! What the table knows of a client, and what it may ask of one.

use std::sync::Arc;
use std::time::Instant;

use wirefs_store::Handle;

/// A client that has opens, locks or delegations. The table calls the last three methods with none
/// of its own locks held.
pub trait Holder: Send + Sync {
    fn id(&self) -> u64;

    /// Whether it has been silent for too long to keep what another needs.
    fn is_absent(&self) -> bool;

    /// Another needs what it holds. If it is still absent, it loses all of its state soon.
    fn expire(&self, now: Instant);

    /// Asks for a delegation back. It may be asked once more, with greater urgency.
    fn recall(&self, recall: Recall, now: Instant);

    /// A lock that `owner` waits for may be free.
    fn notify_lock(&self, handle: Handle, owner: Arc<[u8]>, now: Instant);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DelegationKind {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Nobody is held up, so a holder that cannot be reached keeps the delegation.
    Routine,
    /// Somebody waits, so the delegation is revoked unless it is back within a lease.
    Contested,
}

#[derive(Clone, Copy, Debug)]
pub struct Recall {
    /// The holder's own number for the delegation.
    pub serial: u64,
    pub handle: Handle,
    pub urgency: Urgency,
}

/// Counts its own clones.
#[derive(Clone, Debug, Default)]
pub struct Tally(Arc<()>);

impl Tally {
    pub fn clones(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

#[derive(Clone)]
pub struct LockOwner {
    pub holder: Arc<dyn Holder>,
    pub name: Arc<[u8]>,
    /// The client's and the server's. Each range and each waiter has a clone of its owner.
    pub _tallies: [Tally; 2],
}

impl PartialEq for LockOwner {
    fn eq(&self, other: &Self) -> bool {
        self.holder.id() == other.holder.id() && self.name == other.name
    }
}
