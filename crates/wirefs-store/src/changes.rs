//! The change counter: a file's ctime, plus a count of our own changes to it.
//!
//! ctime alone is not enough. Before Linux 6.13 it moves once a clock tick, and a write sets it
//! before the data is in place. The counts live in a fixed table, so they outlast descriptors.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst, fence};

use rustc_hash::FxBuildHasher;

use crate::attributes::{FileId, Time};
use crate::clock::file_time;
use crate::status::{CTIME_GRAIN_SECONDS, Status};

const SLOTS: usize = 1 << 16;

/// A slot holds a tag that names its file in the top half, then the count, then this flag. A count
/// that nobody has seen need not move, so a stream of writes shares no cache line.
const SEEN: u64 = 1;
const TAG: u64 = 0xffff_ffff << 32;

#[derive(Default)]
struct Slot {
    count: AtomicU64,
    /// The clock tick of our last change, mixed with the file's tag.
    own_change: AtomicU64,
}

impl Slot {
    /// Leaves a count that nobody has seen.
    fn advance(&self, tag: u64) {
        let _ = self.count.fetch_update(SeqCst, SeqCst, |old| {
            (old & (TAG | SEEN) != tag).then(|| tag | (old | SEEN).wrapping_add(1) & !TAG)
        });
    }
}

pub(crate) struct Changes {
    slots: Box<[Slot]>,
}

impl Changes {
    pub(crate) fn new() -> Self {
        Self { slots: (0..SLOTS).map(|_| Slot::default()).collect() }
    }

    fn slot(&self, inode: FileId) -> (&Slot, u64) {
        let hash = FxBuildHasher.hash_one(inode);
        (&self.slots[hash as usize % SLOTS], hash & TAG)
    }

    /// Call after changing a file.
    #[inline]
    pub(crate) fn note(&self, inode: FileId) {
        self.note_at(inode, file_time());
    }

    #[inline]
    fn note_at(&self, inode: FileId, now: Time) {
        let (slot, tag) = self.slot(inode);
        // Whoever sees the present count after this must also see the change.
        fence(SeqCst);
        slot.advance(tag);
        let stamp = tag ^ now.in_nanoseconds();
        if slot.own_change.load(SeqCst) != stamp {
            slot.own_change.store(stamp, SeqCst);
        }
    }

    /// Call on learning that a local program has changed a file.
    pub(crate) fn note_local(&self, inode: FileId) {
        let (slot, tag) = self.slot(inode);
        slot.advance(tag);
    }

    /// A local program that has changed a file in this clock tick can do so again under the same
    /// ctime, unless that `is_fine`. Until the tick ends, no value is given twice.
    pub(crate) fn counter(&self, inode: FileId, status: &Status, is_fine: bool) -> u64 {
        let (slot, tag) = self.slot(inode);
        let changed = status.changed();
        let is_provisional = !is_fine
            && !status.is_settled()
            && slot.own_change.load(SeqCst) != tag ^ status.asked_at.in_nanoseconds();
        if is_provisional {
            slot.advance(tag);
        }
        let mut value = slot.count.load(SeqCst);
        // A file that lost its slot to another follows that one's count while its ctime is fresh.
        if value & TAG != tag
            && status.asked_at.seconds.abs_diff(changed.seconds) > CTIME_GRAIN_SECONDS
        {
            return changed.in_nanoseconds();
        }
        if value & SEEN == 0 {
            value = slot.count.fetch_or(SEEN, SeqCst);
        }
        if is_provisional {
            slot.advance(tag);
        }
        changed.in_nanoseconds().wrapping_add((value & !TAG) >> 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: FileId = FileId { device: 1, inode: 2 };
    const TICK: Time = Time { seconds: 1000, nanoseconds: 4_000_000 };
    const NEXT_TICK: Time = Time { seconds: 1000, nanoseconds: 8_000_000 };
    const LATER: Time = Time { seconds: 2000, nanoseconds: 0 };

    /// The counter, at `now`, of a file whose ctime is `TICK`.
    fn at(changes: &Changes, file: FileId, now: Time) -> u64 {
        changes.counter(file, &Status::with_times(TICK, now), false)
    }

    #[test]
    fn no_value_from_the_tick_of_a_local_change_is_given_again() {
        let changes = Changes::new();
        let values = [TICK, TICK, NEXT_TICK].map(|now| at(&changes, FILE, now));
        assert!(values.is_sorted_by(|earlier, later| earlier < later));
        assert_eq!(at(&changes, FILE, LATER), values[2]);
        assert!(!values.contains(&at(&Changes::new(), FILE, LATER)));
    }

    #[test]
    fn the_value_after_our_own_change_lasts() {
        let changes = Changes::new();
        changes.note_at(FILE, TICK);
        assert_eq!(at(&changes, FILE, TICK), at(&changes, FILE, NEXT_TICK));
    }

    fn rival_of(changes: &Changes, file: FileId) -> FileId {
        let shares_slot =
            |other: &FileId| std::ptr::eq(changes.slot(*other).0, changes.slot(file).0);
        (file.inode + 1..).map(|inode| FileId { inode, ..file }).find(shares_slot).unwrap()
    }

    #[test]
    fn moves_with_each_change_under_one_ctime_and_not_otherwise() {
        let changes = Changes::new();
        let mut last = at(&changes, FILE, LATER);
        for _ in 0..5 {
            changes.note(FILE);
            let now = at(&changes, FILE, LATER);
            assert!(now > last);
            assert_eq!(at(&changes, FILE, LATER), now);
            last = now;
        }
    }

    #[test]
    fn a_rival_for_the_slot_neither_moves_a_quiet_file_nor_hides_a_change() {
        let changes = Changes::new();
        let (file, rival) = (FILE, rival_of(&changes, FILE));
        let quiet = at(&changes, file, LATER);
        changes.note(rival);
        assert_eq!(at(&changes, file, LATER), quiet);

        let before = at(&changes, file, NEXT_TICK);
        changes.note(file);
        changes.note(rival);
        assert_ne!(at(&changes, file, NEXT_TICK), before);
    }
}
