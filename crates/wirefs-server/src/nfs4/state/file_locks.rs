//! One file's lock table, mirrored in the kernel so that it conflicts with local `fcntl` locks.
//!
//! One descriptor holds the union of all the table's locks, however many owners there are. The
//! file system may be slow to answer, so only workers come here.

use std::sync::{Arc, Condvar, MutexGuard, PoisonError};
use std::time::Duration;

use wirefs_store::{Conflict, Context, Handle, LockFile, LockKind};

use super::lock_table::{Lock, LockTable, Range};

/// The last byte that the kernel can lock. Locks beyond it exist only in the table.
const LAST_LOCAL_BYTE: u64 = i64::MAX as u64;
/// A local process does not say when it lets go, so those who wait ask again this often.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Counts its own clones.
#[derive(Clone, Debug, Default)]
pub struct Tally(Arc<()>);

impl Tally {
    pub fn clones(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

#[derive(Clone, Debug)]
pub struct LockOwner {
    pub client: u64,
    pub name: Arc<[u8]>,
    /// The client's and the server's. Each range and each lock stateid has a clone of its owner.
    pub _tallies: [Tally; 2],
}

impl PartialEq for LockOwner {
    fn eq(&self, other: &Self) -> bool {
        self.client == other.client && self.name == other.name
    }
}

/// A lock in the way. Its owner is `None` if a local process holds it.
pub type Obstacle = Lock<Option<LockOwner>>;

#[derive(Debug, Default)]
pub struct FileLocks {
    table: LockTable<LockOwner>,
    /// Open while the table has a lock.
    mirror: Option<LockFile>,
    released: Arc<Condvar>,
}

impl FileLocks {
    pub fn table(&self) -> &LockTable<LockOwner> {
        &self.table
    }

    /// Lets others at the locks, until it is worth asking again.
    pub fn await_release(locks: MutexGuard<'_, Self>) -> MutexGuard<'_, Self> {
        let released = locks.released.clone();
        released.wait_timeout(locks, POLL_INTERVAL).unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn test(
        &mut self,
        files: &Context<'_>,
        file: &Handle,
        wanted: &Lock<LockOwner>,
    ) -> wirefs_store::Result<Option<Obstacle>> {
        let obstacle = self.find_obstacle(files, file, wanted, LockFile::test);
        self.close_if_empty();
        obstacle
    }

    /// Takes the lock, unless something is in the way.
    pub fn lock(
        &mut self,
        files: &Context<'_>,
        file: &Handle,
        wanted: Lock<LockOwner>,
    ) -> wirefs_store::Result<Option<Obstacle>> {
        let obstacle = self.find_obstacle(files, file, &wanted, LockFile::lock);
        if let Ok(None) = obstacle {
            self.table.insert(wanted);
        }
        self.close_if_empty();
        obstacle
    }

    pub fn unlock(&mut self, owner: &LockOwner, range: Range) -> wirefs_store::Result<()> {
        self.table.remove(owner, range);
        self.released.notify_all();
        self.close_if_empty();
        let Some(mirror) = &self.mirror else { return Ok(()) };
        // What others still hold in the range is shared, as the kernel has it already.
        let mut gaps = self.table.gaps(range).into_iter().filter_map(local_range);
        gaps.try_for_each(|(offset, length)| mirror.unlock(offset, length))
    }

    fn find_obstacle(
        &mut self,
        files: &Context<'_>,
        file: &Handle,
        wanted: &Lock<LockOwner>,
        ask_kernel: fn(&LockFile, LockKind, u64, u64) -> wirefs_store::Result<Option<Conflict>>,
    ) -> wirefs_store::Result<Option<Obstacle>> {
        if let Some(Lock { owner, range, exclusive }) = self.table.conflict(wanted).cloned() {
            return Ok(Some(Lock { owner: Some(owner), range, exclusive }));
        }
        let Some((offset, length)) = local_range(wanted.range) else { return Ok(None) };
        let mirror = match &mut self.mirror {
            Some(mirror) => mirror,
            closed => closed.insert(files.lock_file(file)?),
        };
        let kind = if wanted.exclusive { LockKind::Exclusive } else { LockKind::Shared };
        Ok(ask_kernel(mirror, kind, offset, length)?.map(|Conflict { kind, offset, length }| {
            let last = length.checked_sub(1).map_or(u64::MAX, |more| offset.saturating_add(more));
            let range = Range { first: offset, last };
            Lock { owner: None, range, exclusive: kind == LockKind::Exclusive }
        }))
    }

    fn close_if_empty(&mut self) {
        if self.table.locks().is_empty() {
            self.mirror = None;
        }
    }
}

/// The offset and length that `fcntl` takes, where a length of 0 runs to the end.
fn local_range(Range { first, last }: Range) -> Option<(u64, u64)> {
    let length = if last >= LAST_LOCAL_BYTE { 0 } else { last - first + 1 };
    (first <= LAST_LOCAL_BYTE).then_some((first, length))
}
