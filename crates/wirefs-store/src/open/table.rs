//! The table of open files, and when each is closed. Only `close_now` and `make_room` wait for a disk.

use std::collections::hash_map::Entry;
use std::fmt;
use std::hash::BuildHasher;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustc_hash::{FxBuildHasher, FxHashMap};
use rustix::io::Errno;
use wirefs_sys::sync::SharedMutex;

use super::closer::Closers;
use super::descriptor::Descriptors;
use super::file::{Direction, OpenFile};
use super::syncs::Verifier;
use super::thread_files::{ThreadFiles, Threads};
use crate::alarm::Alarm;
use crate::clock::now_ms;
use crate::error::OsResult;
use crate::files::catalog::KeepsOpen;
use crate::files::export::Export;
use crate::files::handle::{ExportId, Handle};
use crate::files::names::Names;
use crate::files::volume::Volume;
use crate::status::stat;

const SHARDS: usize = 256;
/// How long a file stays open after its last use.
const IDLE_MS: u64 = 1000;
/// How many files are compared to make room. The oldest quarter goes.
const EVICTION_SAMPLE: usize = 256;

#[derive(Default)]
struct Shard {
    files: FxHashMap<Handle, Arc<OpenFile>>,
    /// How many [`Hold`]s each file has, open or not.
    holds: FxHashMap<Handle, usize>,
}

#[derive(Default)]
#[repr(align(128))]
struct Padded(SharedMutex<Shard>);

pub(crate) struct OpenFiles {
    shards: Box<[Padded]>,
    threads: Threads,
    closers: Arc<Closers>,
    /// Where the next search for room starts.
    hand: AtomicUsize,
    /// Files whose last hold has ended.
    released: SharedMutex<Vec<Handle>>,
    pub(crate) descriptors: Descriptors,
    pub(crate) verifier: Arc<Verifier>,
    pub(crate) sweep: Alarm,
}

impl OpenFiles {
    pub(crate) fn new(descriptors: Descriptors, verifier: Verifier, names: Arc<Names>) -> Self {
        Self {
            shards: (0..SHARDS).map(|_| Padded::default()).collect(),
            threads: Threads::new(),
            closers: Closers::new(names),
            hand: AtomicUsize::new(0),
            released: SharedMutex::default(),
            descriptors,
            verifier: Arc::new(verifier),
            sweep: Alarm::default(),
        }
    }

    pub(crate) fn for_thread(&self) -> ThreadFiles {
        self.threads.add()
    }

    fn shard(&self, file: &Handle) -> &SharedMutex<Shard> {
        // A shard's own map uses both ends of the hash.
        &self.shards[(FxBuildHasher.hash_one(file) >> 32) as usize % SHARDS].0
    }

    pub(crate) fn get(&self, file: &Handle) -> Option<Arc<OpenFile>> {
        let file = Arc::clone(self.shard(file).lock().files.get(file)?);
        file.touch(now_ms(), Direction::Read);
        Some(file)
    }

    /// Puts a file in the table, unless it is there already. `anchor` is `O_PATH`, unless it
    /// `is_open` for reading and writing.
    pub(crate) fn keep(
        &self,
        export: &Export,
        (handle, volume): (Handle, Arc<Volume>),
        (anchor, is_open): (OwnedFd, bool),
    ) -> OsResult<Arc<OpenFile>> {
        let anchor = self.descriptors.cached.count(anchor);
        let new = Arc::new(OpenFile::new(handle, volume, anchor, Arc::clone(&self.verifier)));
        let mut shard = self.shard(&handle).lock();
        if export.is_removed() {
            return Err(Errno::STALE);
        }
        let kept = Arc::clone(shard.files.entry(handle).or_insert_with(|| Arc::clone(&new)));
        drop(shard);
        kept.touch(now_ms(), Direction::Read);
        if is_open {
            kept.set_opened(Direction::Read, Arc::clone(&new.anchor));
            kept.set_opened(Direction::Write, Arc::clone(&new.anchor));
        }
        self.sweep.soon();
        Ok(kept)
    }

    pub(crate) fn hold(self: &Arc<Self>, file: &Handle) -> Hold {
        *self.shard(file).lock().holds.entry(*file).or_default() += 1;
        Hold { table: Arc::clone(self), file: *file }
    }

    pub(crate) fn holds_on(&self, file: &Handle) -> usize {
        self.shard(file).lock().holds.get(file).copied().unwrap_or(0)
    }

    /// Notes that a file has lost its last name, and says whether it is still to be served.
    pub(crate) fn keeps_removed(&self, file: &OpenFile) -> bool {
        file.set_removed();
        self.holds_on(&file.handle) > 0
    }

    fn take(&self, file: &Handle, most_holds: usize) -> Option<Arc<OpenFile>> {
        let mut shard = self.shard(file).lock();
        let is_free = shard.holds.get(file).is_none_or(|count| *count <= most_holds);
        let file = is_free.then(|| shard.files.remove(file))??;
        drop(shard);
        self.threads.forget(&file);
        Some(file)
    }

    /// Closes a file on this thread, unless it has more holds than `most_holds`.
    pub(crate) fn close_now(&self, file: &Handle, most_holds: usize) {
        if let Some(file) = self.take(file, most_holds) {
            self.closers.hand_over(self.closers.close(vec![file]));
        }
    }

    /// `chosen` is also told whether each file is held.
    fn close_later(&self, mut chosen: impl FnMut(&OpenFile, bool) -> bool) {
        let mut taken = Vec::new();
        for shard in &self.shards {
            let Shard { files, holds } = &mut *shard.0.lock();
            let leaving = files.extract_if(|handle, file| chosen(file, holds.contains_key(handle)));
            taken.extend(leaving.map(|(_, file)| file));
        }
        taken.iter().for_each(|file| self.threads.forget(file));
        self.closers.hand_over(taken);
    }

    /// Says whether all files of the `chosen` exports were closed in time.
    pub(crate) fn close_exports(
        &self,
        chosen: impl Fn(ExportId) -> bool,
        patience: Duration,
    ) -> bool {
        self.close_later(|file, _| chosen(file.handle.export()));
        self.closers.wait(chosen, patience)
    }

    pub(crate) fn close_released(&self) {
        let released = std::mem::take(&mut *self.released.lock());
        self.closers.hand_over(released.iter().filter_map(|file| self.take(file, 0)).collect());
    }

    /// Says whether any file is left that will fall idle. A held file stays open while there is
    /// room, so that it can outlive its removal by a local program.
    pub(crate) fn close_idle(&self) -> bool {
        let (now, mut more) = (now_ms(), false);
        self.close_later(|file, held| {
            let idle = file.is_removed() || now.saturating_sub(file.last_used_ms()) >= IDLE_MS;
            more |= !idle && !held;
            idle && !held
        });
        more
    }

    /// Closes the oldest of a sample of files. The caller waits for those on its own volume alone.
    pub(crate) fn make_room(&self, own_fsid: u64) {
        let (mut sample, mut irreplaceable) = (Vec::new(), Vec::new());
        for _ in 0..SHARDS {
            let shard = self.shards[self.hand.fetch_add(1, Relaxed) % SHARDS].0.lock();
            for (handle, file) in &shard.files {
                let cannot_reopen = file.is_removed() && shard.holds.contains_key(handle);
                let list = if cannot_reopen { &mut irreplaceable } else { &mut sample };
                list.push((file.last_used_ms(), *handle));
            }
            if sample.len() >= EVICTION_SAMPLE {
                break;
            }
        }
        // Removed files that are held may fill all but an eighth.
        let limit = self.descriptors.cached.limit;
        if sample.len() < EVICTION_SAMPLE.min(limit / 8) && irreplaceable.len() > limit / 4 {
            sample = irreplaceable;
        }
        sample.sort_unstable_by_key(|(used_ms, _)| *used_ms);
        sample.truncate(sample.len().div_ceil(4));
        let oldest = sample.iter().filter_map(|(_, file)| self.take(file, usize::MAX));
        let (own, others) = oldest.partition(|file| file.volume.fsid == own_fsid);
        self.closers.hand_over(others);
        self.closers.hand_over(self.closers.close(own));
    }
}

impl KeepsOpen for OpenFiles {
    fn has_open(&self, file: &Handle) -> bool {
        self.get(file).is_some_and(|file| {
            !file.is_removed() && stat(&file).is_ok_and(|now| !file.volume.has_removed(&now))
        })
    }
}

/// A client's claim on a file that it has open. Dropping it never waits.
pub struct Hold {
    table: Arc<OpenFiles>,
    file: Handle,
}

impl fmt::Debug for Hold {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Hold").field(&self.file).finish()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut shard = self.table.shard(&self.file).lock();
        let Entry::Occupied(mut count) = shard.holds.entry(self.file) else { return };
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
            if shard.files.contains_key(&self.file) {
                drop(shard);
                self.table.released.lock().push(self.file);
                self.table.sweep.at_once();
            }
        }
    }
}
