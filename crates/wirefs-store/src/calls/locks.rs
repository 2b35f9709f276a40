//! Byte-range locks that local programs see.

use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::FlockType;
use wirefs_sys::files::{RangeLock, find_conflicting_lock, set_lock};

use crate::attributes::Time;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::files::handle::Handle;
use crate::files::traits::Medium;
use crate::open::descriptor::Descriptor;
use crate::open::file::Direction;
use crate::status::stat;
use crate::steps::{opening, permission};
use crate::store::Shared;

/// How often a lock is tried whose obstacle is gone by the time we ask what it is.
const MAX_TRIES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockKind {
    Shared,
    Exclusive,
}

/// A lock that another holds. A `length` of 0 runs to the end of any file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflict {
    pub kind: LockKind,
    pub offset: u64,
    pub length: u64,
}

/// One holder of locks on a file. They conflict with local `fcntl` locks and with other holders,
/// and end when this is dropped.
///
/// A `length` of 0 runs to the end of any file, and ranges stop at `i64::MAX`.
#[derive(Debug)]
pub struct LockFile {
    file: Arc<Descriptor>,
    is_writable: bool,
    store: Weak<Shared>,
}

pub(crate) fn check_lock(cx: &Context<'_>, file: &Handle, kind: LockKind) -> Result<()> {
    let file = opening::regular(cx, file)?;
    if kind == LockKind::Exclusive {
        permission::check_writable(cx)?;
    }
    if !cx.options.checks_lockers {
        return Ok(());
    }
    let permit = |direction| permission::permit(cx, &file, direction).map(drop);
    permit(Direction::Read).or_else(|_| permit(Direction::Write))
}

pub(crate) fn lock_file(cx: &Context<'_>, file: &Handle, kind: LockKind) -> Result<LockFile> {
    let (store, file) = (cx.store(), opening::regular(cx, file)?);
    cx.leave_loop_if(file.medium() != Medium::Memory)?;
    if store.open.descriptors.locking.is_full() {
        return Err(Errno::NOLCK.into());
    }
    let (opened, is_writable) = match (store.leases.descriptor_for(file.id(), None), kind) {
        (Some(leased), _) => (leased?, true),
        (None, LockKind::Shared) => (opening::open_as_server(cx, &file, OFlags::RDONLY)?, false),
        (None, LockKind::Exclusive) => (opening::open_as_server(cx, &file, OFlags::RDWR)?, true),
    };
    let file = store.open.descriptors.locking.count(opened);
    Ok(LockFile { file, is_writable, store: Arc::downgrade(&cx.cache.store) })
}

/// A descriptor that was a lease's has twins, which would keep its locks.
impl Drop for LockFile {
    fn drop(&mut self) {
        _ = self.unlock(0, 0);
    }
}

/// No call waits for a holder, but each may wait for the file system, as may dropping it.
impl LockFile {
    /// Whether it can hold exclusive locks.
    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// Another holder on the same file, for shared locks.
    pub fn reopen_for_reading(&self) -> Result<Self> {
        let store = self.store.upgrade().ok_or(Error::Stale)?;
        let opened = store.catalog.proc.reopen(&self.file, OFlags::RDONLY | OFlags::NONBLOCK)?;
        let file = store.open.descriptors.locking.count(opened);
        Ok(Self { file, is_writable: false, store: self.store.clone() })
    }

    /// The file's ctime.
    pub fn changed(&self) -> Result<Time> {
        Ok(Time::of(stat(&self.file)?.stx_ctime))
    }

    /// `None` if the lock was granted.
    pub fn lock(&self, kind: LockKind, offset: u64, length: u64) -> Result<Option<Conflict>> {
        for _ in 0..MAX_TRIES {
            match set_lock(self.file.as_fd(), range(Some(kind), offset, length)) {
                Ok(()) => return Ok(None),
                Err(Errno::AGAIN | Errno::ACCESS) => {}
                Err(errno) => return Err(errno.into()),
            }
            if let Some(conflict) = self.test(kind, offset, length)? {
                return Ok(Some(conflict));
            }
        }
        Ok(Some(Conflict { kind: LockKind::Exclusive, offset, length }))
    }

    /// `None` if the lock would be granted.
    pub fn test(&self, kind: LockKind, offset: u64, length: u64) -> Result<Option<Conflict>> {
        let found = find_conflicting_lock(self.file.as_fd(), range(Some(kind), offset, length))?;
        Ok(found.map(|lock| Conflict {
            kind: if lock.kind == FlockType::ReadLock {
                LockKind::Shared
            } else {
                LockKind::Exclusive
            },
            offset: lock.offset as u64,
            length: lock.length as u64,
        }))
    }

    pub fn unlock(&self, offset: u64, length: u64) -> Result<()> {
        Ok(set_lock(self.file.as_fd(), range(None, offset, length))?)
    }
}

fn range(kind: Option<LockKind>, offset: u64, length: u64) -> RangeLock {
    let offset = i64::try_from(offset).unwrap_or(i64::MAX);
    let fits = |length: &i64| offset.checked_add(*length).is_some();
    let kind = match kind {
        Some(LockKind::Shared) => FlockType::ReadLock,
        Some(LockKind::Exclusive) => FlockType::WriteLock,
        None => FlockType::Unlocked,
    };
    RangeLock { kind, offset, length: i64::try_from(length).ok().filter(fits).unwrap_or(0) }
}
