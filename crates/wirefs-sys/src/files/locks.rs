//! Byte-range locks that belong to an open file description (fcntl(2), `F_OFD_SETLK`).

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Result;
use rustix::process::FlockType;

use super::checked;

/// A `length` of 0 runs to the end of any file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RangeLock {
    pub kind: FlockType,
    pub offset: i64,
    pub length: i64,
}

/// Takes or frees a range. Fails with `AGAIN` or `ACCESS`, at once, if another holds it.
pub fn set_lock(file: BorrowedFd<'_>, lock: RangeLock) -> Result<()> {
    control(file, libc::F_OFD_SETLK, lock).map(drop)
}

/// One lock of another holder that stands in the way of `lock`.
pub fn find_conflicting_lock(file: BorrowedFd<'_>, lock: RangeLock) -> Result<Option<RangeLock>> {
    let found = control(file, libc::F_OFD_GETLK, lock)?;
    let kind = match i32::from(found.l_type) {
        libc::F_UNLCK => return Ok(None),
        libc::F_RDLCK => FlockType::ReadLock,
        _ => FlockType::WriteLock,
    };
    Ok(Some(RangeLock { kind, offset: found.l_start, length: found.l_len }))
}

fn control(file: BorrowedFd<'_>, command: libc::c_int, lock: RangeLock) -> Result<libc::flock> {
    let mut range = libc::flock {
        l_type: lock.kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: lock.offset,
        l_len: lock.length,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `flock`, which outlives the call.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) })?;
    Ok(range)
}
