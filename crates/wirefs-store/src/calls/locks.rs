//! Byte-range locks that local programs see.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::FlockType;
use wirefs_sys::files::{RangeLock, find_conflicting_lock, set_lock};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::files::handle::Handle;
use crate::files::traits::Medium;
use crate::open::descriptor::Descriptor;
use crate::steps::opening;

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
    may_wait: bool,
}

pub(crate) fn lock_file(cx: &Context<'_>, file: &Handle) -> Result<LockFile> {
    let file = opening::regular(cx, file)?;
    cx.leave_loop_if(file.medium() != Medium::Memory)?;
    let allowance = &cx.store().open.descriptors.locking;
    if allowance.is_full() {
        return Err(Errno::NOLCK.into());
    }
    let opened = match opening::open_as_server(cx, &file, OFlags::RDWR) {
        // Enough for shared locks.
        Err(Error::Os(Errno::ACCESS | Errno::PERM | Errno::ROFS | Errno::TXTBSY)) => {
            opening::open_as_server(cx, &file, OFlags::RDONLY)
        }
        opened => opened,
    }?;
    Ok(LockFile { file: allowance.count(opened), may_wait: file.medium() == Medium::Remote })
}

impl LockFile {
    /// Whether calls on this, and dropping it, belong on a worker. None waits for a holder.
    pub fn may_wait(&self) -> bool {
        self.may_wait
    }

    /// `None` if the lock was granted.
    pub fn lock(&self, kind: LockKind, offset: u64, length: u64) -> Result<Option<Conflict>> {
        for _ in 0..MAX_TRIES {
            match set_lock(self.file.as_fd(), range(Some(kind), offset, length)) {
                Ok(()) => return Ok(None),
                Err(Errno::AGAIN | Errno::ACCESS) => {}
                // The server could open the file only for reading.
                Err(Errno::BADF) => return Err(Errno::ACCESS.into()),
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
