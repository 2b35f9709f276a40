//! Shares out `RLIMIT_MEMLOCK`, against which the kernel counts every registration.
//!
//! An eighth is left for the queues that drivers pin. A share is kept for registrations that last
//! one operation, so that work always goes on. Mailboxes and whole slabs have the rest.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use wirefs_sys::buffer::MAX_BUFFER_BYTES;

use crate::{Error, Result};

pub const REMEDY: &str =
    "raise it with \"ulimit -l unlimited\", or LimitMEMLOCK=infinity under systemd";

/// Below this, one call and its reply may not fit.
pub const MINIMUM_BYTES: usize = 5 << 20;

static LEDGER: LazyLock<Ledger> = LazyLock::new(|| Ledger::new(raise_limit()));

/// The limit, unless this process may pin what it likes.
pub fn limit_bytes() -> Option<usize> {
    LEDGER.limit_bytes
}

/// The share of the limit that mailboxes may take.
pub fn mailbox_share_bytes() -> usize {
    LEDGER.lasting_share
}

fn raise_limit() -> Option<usize> {
    // The capability counts only in the first user namespace, whose map covers every ID.
    let is_first_namespace = std::fs::read_to_string("/proc/self/uid_map")
        .map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]));
    let is_exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    if is_exempt && is_first_namespace {
        return None;
    }
    let Rlimit { current, maximum } = getrlimit(Resource::Memlock);
    let raised = setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum });
    raised.map_or(current, |()| maximum).map(|bytes| bytes.try_into().unwrap_or(usize::MAX))
}

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Mailbox,
    Slab,
    Operation,
}

struct Ledger {
    limit_bytes: Option<usize>,
    lasting_share: usize,
    slab_share: usize,
    operation_share: usize,
    lasting: AtomicUsize,
    operations: AtomicUsize,
}

impl Ledger {
    fn new(limit_bytes: Option<usize>) -> Self {
        let limit = limit_bytes.unwrap_or(usize::MAX);
        let operation_share = (limit / 8).max((3 * MAX_BUFFER_BYTES).min(limit / 2));
        let lasting_share = limit - limit / 8 - operation_share;
        // Slabs stop early, because a connection cannot do without its mailbox.
        let slab_share = lasting_share.saturating_sub((limit / 8).max(2 << 20));
        let (lasting, operations) = Default::default();
        Self { limit_bytes, lasting_share, slab_share, operation_share, lasting, operations }
    }

    fn charge(&self, purpose: Purpose, bytes: usize) -> Result<Charge<'_>> {
        let (used, share) = match purpose {
            Purpose::Mailbox => (&self.lasting, self.lasting_share),
            Purpose::Slab => (&self.lasting, self.slab_share),
            Purpose::Operation => (&self.operations, self.operation_share),
        };
        let within = |sum: usize| sum.checked_add(bytes).filter(|&sum| sum <= share);
        used.fetch_update(Relaxed, Relaxed, within).map_err(|_| Error::Memlock)?;
        Ok(Charge { used, bytes })
    }
}

/// Pinned bytes, which are refunded on drop.
pub(crate) struct Charge<'a> {
    used: &'a AtomicUsize,
    bytes: usize,
}

pub(crate) fn charge(purpose: Purpose, bytes: usize) -> Result<Charge<'static>> {
    LEDGER.charge(purpose, bytes)
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slabs_and_mailboxes_leave_room_for_a_call_and_its_reply() {
        for limit in [MINIMUM_BYTES, 8 << 20, 1 << 30] {
            let ledger = Ledger::new(Some(limit));
            let fill = |purpose, bytes| {
                std::iter::from_fn(|| ledger.charge(purpose, bytes).ok()).collect::<Vec<_>>()
            };
            let slabs = fill(Purpose::Slab, 288 << 10);
            let mailboxes = fill(Purpose::Mailbox, 64 << 10);
            let operations = fill(Purpose::Operation, MAX_BUFFER_BYTES);
            assert!(mailboxes.len() >= 16 && operations.len() >= 2, "{limit}");
            let all = slabs.iter().chain(&mailboxes).chain(&operations);
            assert!(all.map(|charge| charge.bytes).sum::<usize>() <= limit / 8 * 7);
            drop(operations);
            assert!(ledger.charge(Purpose::Operation, MAX_BUFFER_BYTES).is_ok());
        }
    }
}
