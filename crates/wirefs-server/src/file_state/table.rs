//! All files that have state, and the quick tests that keep other calls away from its locks.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use rustc_hash::FxBuildHasher;
use wirefs_store::FileId;
use wirefs_transport::server::Signal;

use super::file::{File, Intent, Notice};
use super::holder::Urgency;
use super::shards::{self, Shards};

const BUCKETS: usize = 1 << 14;
/// A file that was fought over is not delegated again for this long.
const CONTENTION_MEMORY: Duration = Duration::from_secs(30);

/// What is known of the files whose inode numbers hash alike.
#[derive(Default)]
struct Bucket {
    /// How many of them restrict reading, and how many restrict changing.
    restricted: [AtomicU32; 2],
    /// In seconds from the table's start.
    contended_until: AtomicU32,
}

pub struct FileTable {
    files: Shards<File>,
    buckets: Box<[Bucket]>,
    /// The sums over all buckets.
    restricted: [AtomicUsize; 2],
    locked_ranges: AtomicUsize,
    started: Instant,
}

fn side(intent: Intent) -> usize {
    usize::from(matches!(intent, Intent::Alter | Intent::Write))
}

impl FileTable {
    pub fn new(now: Instant) -> Self {
        let buckets = (0..BUCKETS).map(|_| Bucket::default()).collect();
        Self {
            files: Shards::default(),
            buckets,
            restricted: Default::default(),
            locked_ranges: 0.into(),
            started: now,
        }
    }

    /// Runs `step` on a file's state, and then tells those whom it concerns.
    pub fn with<T>(&self, id: FileId, now: Instant, step: impl FnOnce(&mut File) -> T) -> T {
        let mut shard = self.files.of(id);
        let file = shard.entry(id).or_default();
        let (before, ranges_before) = (file.restrictions(), file.locks().locks().len());
        let result = step(file);
        if let change @ 1.. = file.locks().locks().len().wrapping_sub(ranges_before) {
            self.locked_ranges.fetch_add(change, Relaxed);
        }
        self.count_restrictions(id, before, file.restrictions());
        let is_unused = file.is_unused();
        if is_unused {
            file.close();
        }
        let notices = std::mem::take(&mut file.notices);
        if is_unused {
            shards::remove(&mut shard, id);
        }
        drop(shard);
        let is_contest = |notice: &Notice| matches!(notice, Notice::Recall(_, recall) if recall.urgency == Urgency::Contested);
        if notices.iter().any(is_contest) {
            let until = self.seconds(now + CONTENTION_MEMORY);
            self.bucket(id.inode).contended_until.store(until, Relaxed);
        }
        notices.into_iter().for_each(|notice| notice.deliver(now));
        result
    }

    fn count_restrictions(&self, id: FileId, before: [bool; 2], after: [bool; 2]) {
        for side in (0..2).filter(|&side| before[side] != after[side]) {
            let (in_bucket, in_all) =
                (&self.bucket(id.inode).restricted[side], &self.restricted[side]);
            if after[side] {
                in_bucket.fetch_add(1, SeqCst);
                in_all.fetch_add(1, SeqCst);
            } else {
                in_bucket.fetch_sub(1, SeqCst);
                in_all.fetch_sub(1, SeqCst);
            }
        }
    }

    /// False if no delegation or share reservation can forbid `intent` on a file with this inode
    /// number. It takes no lock, and writes nothing.
    #[inline]
    pub fn may_restrict(&self, inode: u64, intent: Intent) -> bool {
        self.bucket(inode).restricted[side(intent)].load(SeqCst) != 0
    }

    /// The same for all files, to spare a call finding out which file a name leads to.
    #[inline]
    pub fn restricts_any(&self, intent: Intent) -> bool {
        self.restricted[side(intent)].load(SeqCst) != 0
    }

    /// Recalls the delegations that forbid `intent`. The signal is raised when they are back.
    #[inline]
    pub fn recall_for(
        &self,
        id: FileId,
        actor: Option<u64>,
        intent: Intent,
        now: Instant,
    ) -> Result<(), Signal> {
        if !self.may_restrict(id.inode, intent) {
            return Ok(());
        }
        self.with(id, now, |file| file.recall_for(actor, intent))
    }

    pub fn locked_ranges(&self) -> usize {
        self.locked_ranges.load(Relaxed)
    }

    pub fn was_contended(&self, id: FileId, now: Instant) -> bool {
        self.seconds(now) < self.bucket(id.inode).contended_until.load(Relaxed)
    }

    #[inline]
    fn bucket(&self, inode: u64) -> &Bucket {
        &self.buckets[(FxBuildHasher.hash_one(inode) >> 32) as usize % BUCKETS]
    }

    fn seconds(&self, time: Instant) -> u32 {
        time.saturating_duration_since(self.started).as_secs() as u32
    }
}
