//! The change counter: a file's ctime, plus a count of our own changes to it.
//!
//! ctime alone is not enough. Before Linux 6.13 it moves once a clock tick, and a write sets it
//! before the data is in place. The counts live in a fixed table, so they outlast descriptors.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst, fence};

use rustc_hash::FxBuildHasher;
use rustix::time::{ClockId, clock_gettime};

use crate::Time;

const SLOTS: usize = 1 << 16;

/// A slot holds a tag that names its file in the top half, then the count, then this flag. A count
/// that nobody has seen need not move, so a stream of writes shares no cache line.
const SEEN: u64 = 1;
const TAG: u64 = 0xffff_ffff << 32;

/// How long a file may go on changing under one ctime, on the coarsest file system.
const CTIME_GRAIN_SECONDS: u64 = 2;

/// A file on this host, whatever the export: its device and inode number.
pub(crate) type Inode = (u64, u64);

pub(crate) struct Changes {
    slots: Box<[AtomicU64]>,
}

impl Changes {
    pub(crate) fn new() -> Self {
        Self { slots: (0..SLOTS).map(|_| AtomicU64::new(0)).collect() }
    }

    fn slot(&self, inode: Inode) -> (&AtomicU64, u64) {
        let hash = FxBuildHasher.hash_one(inode);
        (&self.slots[hash as usize % SLOTS], hash & TAG)
    }

    /// Call after changing a file.
    #[inline]
    pub(crate) fn note(&self, inode: Inode) {
        let (slot, tag) = self.slot(inode);
        // Whoever sees the present count after this must also see the change.
        fence(SeqCst);
        let _ = slot.fetch_update(SeqCst, SeqCst, |old| {
            (old & (TAG | SEEN) != tag).then(|| tag | (old | SEEN).wrapping_add(1) & !TAG)
        });
    }

    pub(crate) fn counter(&self, inode: Inode, changed: Time) -> u64 {
        let (slot, tag) = self.slot(inode);
        let mut value = slot.load(SeqCst);
        // A file that lost its slot to another follows that one's count while its ctime is fresh.
        if value & TAG != tag && !is_fresh(changed) {
            return changed.in_nanoseconds();
        }
        if value & SEEN == 0 {
            value = slot.fetch_or(SEEN, SeqCst);
        }
        changed.in_nanoseconds().wrapping_add((value & !TAG) >> 1)
    }
}

fn is_fresh(changed: Time) -> bool {
    clock_gettime(ClockId::RealtimeCoarse).tv_sec.abs_diff(changed.seconds) <= CTIME_GRAIN_SECONDS
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: Time = Time { seconds: 1000, nanoseconds: 0 };

    fn rival_of(changes: &Changes, file: Inode) -> Inode {
        let shares_slot =
            |other: &Inode| std::ptr::eq(changes.slot(*other).0, changes.slot(file).0);
        (file.1 + 1..).map(|number| (file.0, number)).find(shares_slot).unwrap()
    }

    #[test]
    fn moves_with_each_change_under_one_ctime_and_not_otherwise() {
        let changes = Changes::new();
        let mut last = changes.counter((1, 2), OLD);
        for _ in 0..5 {
            changes.note((1, 2));
            let now = changes.counter((1, 2), OLD);
            assert!(now > last);
            assert_eq!(changes.counter((1, 2), OLD), now);
            last = now;
        }
    }

    #[test]
    fn a_rival_for_the_slot_neither_moves_a_quiet_file_nor_hides_a_change() {
        let changes = Changes::new();
        let (file, rival) = ((1, 2), rival_of(&changes, (1, 2)));
        let quiet = changes.counter(file, OLD);
        changes.note(rival);
        assert_eq!(changes.counter(file, OLD), quiet);

        let now = Time { seconds: clock_gettime(ClockId::Realtime).tv_sec + 1, nanoseconds: 0 };
        let before = changes.counter(file, now);
        changes.note(file);
        changes.note(rival);
        assert_ne!(changes.counter(file, now), before);
    }
}
