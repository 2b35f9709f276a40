//! Shows the table's locks to the kernel, so that they conflict with local `fcntl` locks.
//!
//! One descriptor holds the union of a file's locks, however many owners there are. The file system
//! may be slow to answer, so neither a loop nor the keeper of leases comes here.

use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashSet;
use wirefs_store::{Conflict, Context, FileId, Handle, LockFile, LockKind, Time};
use wirefs_sys::sync::SharedMutex;

use super::file::File;
use super::holder::LockOwner;
use super::lock_table::{Lock, Range, gaps};
use super::shards::{self, Shards};
use super::shares::Share;
use super::table::FileTable;

/// The last byte that the kernel can lock. Locks beyond it exist only in the table.
const LAST_LOCAL_BYTE: u64 = i64::MAX as u64;

#[derive(Default)]
struct Kernel {
    /// Open while the table has a lock.
    file: Option<LockFile>,
    /// The absent holders whose locks the kernel no longer has, and the file's ctime at that time.
    lapsed: Vec<(u64, Option<Time>)>,
}

#[derive(Default)]
pub struct Mirrors {
    files: Shards<Arc<SharedMutex<Kernel>>>,
    /// `Some` while the kernel's conflicts are passed over: the files on which one has been.
    overruled: SharedMutex<Option<FxHashSet<FileId>>>,
}

/// The right to add locks to one file, and to change what the kernel has of them.
pub struct Mirror<'a> {
    kernel: &'a mut Kernel,
    overruled: &'a SharedMutex<Option<FxHashSet<FileId>>>,
    table: &'a FileTable,
    id: FileId,
    now: Instant,
}

impl Mirrors {
    /// A server that has been replaced, and has not noticed, still has its clients' locks in the
    /// kernel. They cannot be told from a local program's, so none counts until it lets go. Returns
    /// the files whose locks are then to be [taken again](Mirror::retake).
    pub fn overrule_kernel(&self, overrules: bool) -> FxHashSet<FileId> {
        let mut overruled = self.overruled.lock();
        if overrules {
            overruled.get_or_insert_default();
        }
        overruled.take_if(|_| !overrules).unwrap_or_default()
    }

    pub fn with<T>(
        &self,
        table: &FileTable,
        id: FileId,
        now: Instant,
        step: impl FnOnce(&mut Mirror<'_>) -> T,
    ) -> T {
        let shared = self.files.of(id).entry(id).or_default().clone();
        let mut kernel = shared.lock();
        let result =
            step(&mut Mirror { kernel: &mut kernel, overruled: &self.overruled, table, id, now });
        if table.with(id, now, |file| file.locks().locks().is_empty()) {
            *kernel = Kernel::default();
        }
        let is_closed = kernel.file.is_none();
        // Under the shard's lock, so that the last to leave sees that it is the last.
        let mut shard = self.files.of(id);
        drop(kernel);
        if is_closed && Arc::strong_count(&shared) == 2 {
            shards::remove(&mut shard, id);
        }
        drop(shared);
        result
    }
}

impl Mirror<'_> {
    /// A local program's lock that stands in the way.
    pub fn test(
        &mut self,
        files: &Context<'_>,
        handle: &Handle,
        wanted: &Lock<LockOwner>,
    ) -> wirefs_store::Result<Option<Lock<()>>> {
        let Some((offset, length)) = local_range(wanted.range) else { return Ok(None) };
        let file = self.open(files, handle, LockKind::Shared)?;
        let conflict = file.test(kind_of(wanted), offset, length)?;
        Ok(conflict.filter(|_| self.overruled.lock().is_none()).map(local_lock))
    }

    /// Takes the lock in the kernel, unless a local program's stands in the way. The caller then
    /// puts it in the table, or else calls [`release`](Self::release).
    pub fn lock(
        &mut self,
        files: &Context<'_>,
        handle: &Handle,
        wanted: &Lock<LockOwner>,
    ) -> wirefs_store::Result<Option<Lock<()>>> {
        let Some((offset, length)) = local_range(wanted.range) else { return Ok(None) };
        let file = self.open(files, handle, kind_of(wanted))?;
        let conflict = file.lock(kind_of(wanted), offset, length)?;
        let is_overruled = || self.overruled.lock().as_mut().map(|it| it.insert(self.id)).is_some();
        Ok(conflict.filter(|_| !is_overruled()).map(local_lock))
    }

    /// Gives the kernel all of the table's locks. False if a local program has one of them.
    pub fn retake(&mut self) -> bool {
        let mut locks = self.look(|state| state.locks().locks().to_vec());
        locks.retain(|lock| !self.has_lapsed(lock.owner.holder.id()));
        locks.iter().filter(|lock| !self.take(lock)).count() == 0
    }

    fn take(&self, lock: &Lock<LockOwner>) -> bool {
        let wanted = self.kernel.file.as_ref().zip(local_range(lock.range));
        wanted.is_none_or(|(file, (at, length))| file.lock(kind_of(lock), at, length) == Ok(None))
    }

    /// Only an exclusive lock opens the file for writing, which keeps it from being executed.
    fn open(
        &mut self,
        files: &Context<'_>,
        handle: &Handle,
        kind: LockKind,
    ) -> wirefs_store::Result<&LockFile> {
        let file = match self.kernel.file.take() {
            Some(file) if kind == LockKind::Shared || file.is_writable() => file,
            old => {
                self.kernel.file = old;
                let new = files.lock_file(handle, kind)?;
                self.copy_locks_to(&new)?;
                new
            }
        };
        Ok(self.kernel.file.insert(file))
    }

    /// All that are held are shared, so both descriptors can have them for a moment.
    fn copy_locks_to(&self, new: &LockFile) -> wirefs_store::Result<()> {
        let mut ranges = self.look(|file| self.held(file)).into_iter().filter_map(local_range);
        ranges.try_for_each(|(offset, length)| new.lock(LockKind::Shared, offset, length).map(drop))
    }

    /// Frees in the kernel what the table no longer has in `range`.
    pub fn release(&mut self, range: Range) -> wirefs_store::Result<()> {
        let Some(file) = &self.kernel.file else { return Ok(()) };
        let (held, needs_writing) = self.look(|state| {
            let is_exclusive = state.locks().locks().iter().any(|lock| lock.exclusive);
            let is_written = state.shares().access & Share::WRITE != 0;
            (self.held(state), is_exclusive || is_written || state.write_delegation().is_some())
        });
        if file.is_writable()
            && !needs_writing
            && !held.is_empty()
            && let Ok(reading) = file.reopen_for_reading()
        {
            self.copy_locks_to(&reading)?;
            self.kernel.file = Some(reading);
            return Ok(());
        }
        let mut gaps = gaps(held, range).into_iter().filter_map(local_range);
        gaps.try_for_each(|(offset, length)| file.unlock(offset, length))
    }

    /// Lets local programs have what absent holders have locked. The kernel would not say when one
    /// needs it.
    pub fn lapse_absent(&mut self) -> wirefs_store::Result<()> {
        let mut absent: Vec<u64> = self.look(|file| {
            let holders = file.locks().locks().iter().map(|lock| &lock.owner.holder);
            holders.filter(|holder| holder.is_absent()).map(|holder| holder.id()).collect()
        });
        absent.sort_unstable();
        absent.dedup();
        absent.retain(|&holder| !self.has_lapsed(holder));
        let changed = self.changed();
        self.kernel.lapsed.extend(absent.into_iter().map(|holder| (holder, changed)));
        self.release(Range::ALL)
    }

    /// Takes the locks of a holder that is back. False if a local program has one of them, or has
    /// changed the file meanwhile.
    pub fn restore(&mut self, holder: u64) -> bool {
        let Some(index) = self.kernel.lapsed.iter().position(|(id, _)| *id == holder) else {
            return true;
        };
        let (_, changed_before) = self.kernel.lapsed.swap_remove(index);
        let (locks, has_other_writers) = self.look(|state| {
            let own = state.locks().locks().iter().filter(|it| it.owner.holder.id() == holder);
            (own.cloned().collect::<Vec<_>>(), state.has_other_writers(holder))
        });
        let is_unchanged = || has_other_writers || self.changed() == changed_before;
        self.kernel.file.is_none() || locks.iter().all(|lock| self.take(lock)) && is_unchanged()
    }

    fn changed(&self) -> Option<Time> {
        self.kernel.file.as_ref()?.changed().ok()
    }

    fn has_lapsed(&self, holder: u64) -> bool {
        self.kernel.lapsed.iter().any(|(id, _)| *id == holder)
    }

    /// The ranges that the kernel should have.
    fn held(&self, file: &File) -> Vec<Range> {
        let locks = file.locks().locks().iter();
        locks.filter(|it| !self.has_lapsed(it.owner.holder.id())).map(|it| it.range).collect()
    }

    fn look<T>(&self, at: impl FnOnce(&File) -> T) -> T {
        self.table.with(self.id, self.now, |file| at(file))
    }
}

fn kind_of(lock: &Lock<LockOwner>) -> LockKind {
    if lock.exclusive { LockKind::Exclusive } else { LockKind::Shared }
}

/// The offset and length that `fcntl` takes, where a length of 0 runs to the end.
fn local_range(Range { first, last }: Range) -> Option<(u64, u64)> {
    let length = if last >= LAST_LOCAL_BYTE { 0 } else { last - first + 1 };
    (first <= LAST_LOCAL_BYTE).then_some((first, length))
}

fn local_lock(Conflict { kind, offset, length }: Conflict) -> Lock<()> {
    let last = length.checked_sub(1).map_or(u64::MAX, |more| offset.saturating_add(more));
    Lock { owner: (), range: Range { first: offset, last }, exclusive: kind == LockKind::Exclusive }
}
