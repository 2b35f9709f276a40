//! The ids under which the calling thread, and no other, reaches files.

use std::cell::Cell;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::Access;
use rustix::io::{Errno, Result};

use super::checked;

thread_local! {
    static KEEPS_CREDENTIALS: Cell<bool> = const { Cell::new(false) };
}

/// Declares that this thread must never change its credentials, not even for a moment.
///
/// The kernel takes RDMA commands only from a thread that still has the very credentials under
/// which the device was opened (`ib_safe_file_access`). Changing back makes equal ones, not those.
pub fn keep_credentials() {
    KEEPS_CREDENTIALS.set(true);
}

/// Whether this thread has called [`keep_credentials`].
#[inline]
pub fn keeps_credentials() -> bool {
    KEEPS_CREDENTIALS.get()
}

/// Sets this thread's file-system user.
pub fn set_file_uid(uid: u32) -> Result<()> {
    exchange_file_uid(uid);
    if exchange_file_uid(u32::MAX) == uid { Ok(()) } else { Err(Errno::PERM) }
}

/// The same in one system call, for a user that the kernel is known to accept. Returns the one before.
pub fn exchange_file_uid(uid: u32) -> u32 {
    exchange_id(libc::SYS_setfsuid, uid)
}

/// Sets this thread's file-system group.
pub fn set_file_gid(gid: u32) -> Result<()> {
    exchange_id(libc::SYS_setfsgid, gid);
    if exchange_id(libc::SYS_setfsgid, u32::MAX) == gid { Ok(()) } else { Err(Errno::PERM) }
}

/// Both calls return the id that was in force, and ignore -1 (setfsuid(2)).
fn exchange_id(call: libc::c_long, id: u32) -> u32 {
    // SAFETY: both calls take one integer and touch no memory.
    unsafe { libc::syscall(call, id) as u32 }
}

/// Asks the kernel whether this thread's file-system ids give `access` to an open file, which may
/// be an `O_PATH` descriptor.
pub fn may_access(file: BorrowedFd<'_>, access: Access) -> Result<()> {
    let flags = libc::AT_EMPTY_PATH | libc::AT_EACCESS;
    // SAFETY: the descriptor is open and the path is a C string, which the call only reads.
    checked(unsafe {
        libc::syscall(libc::SYS_faccessat2, file.as_raw_fd(), c"".as_ptr(), access.bits(), flags)
    })
    .map(drop)
}
