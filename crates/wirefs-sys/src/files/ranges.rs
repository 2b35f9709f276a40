//! Calls on a range of a file.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Result;

use super::checked;

/// The same on every 64-bit architecture that Rust supports, apart from MIPS.
const SYS_CACHESTAT: libc::c_long = 451;

/// How many pages of a range are in the page cache, or on their way into it. Needs Linux 6.5.
pub fn cached_pages(file: BorrowedFd<'_>, offset: u64, length: u64) -> Result<u64> {
    let range = [offset, length];
    let mut counts = [0_u64; 5];
    // SAFETY: `struct cachestat_range` is two u64 and `struct cachestat` is five.
    checked(unsafe {
        libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0)
    })?;
    Ok(counts[0])
}

/// Sends a range's dirty pages to the disk without waiting for them. This makes nothing stable,
/// and leaves any write-back error for the next sync to report.
pub fn start_write_back(file: BorrowedFd<'_>, offset: u64, length: u64) -> Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WRITE;
    // SAFETY: the call takes integers only.
    checked(unsafe { libc::sync_file_range(file.as_raw_fd(), offset as i64, length as i64, flags) })
        .map(drop)
}

/// Makes a range of `target` share its blocks with one of `source` (ioctl_ficlonerange(2)).
pub fn clone_range(
    (source, source_offset): (BorrowedFd<'_>, u64),
    (target, target_offset): (BorrowedFd<'_>, u64),
    length: u64,
) -> Result<()> {
    let range = libc::file_clone_range {
        src_fd: source.as_raw_fd().into(),
        src_offset: source_offset,
        src_length: length,
        dest_offset: target_offset,
    };
    // SAFETY: FICLONERANGE reads one `file_clone_range`, which outlives the call.
    checked(unsafe { libc::ioctl(target.as_raw_fd(), libc::FICLONERANGE, &raw const range) })
        .map(drop)
}

/// Whether an offset lies past the largest file that the file system allows, for those that answer
/// `FS_IOC_FIEMAP` on `file`.
pub fn exceeds_largest_file(file: BorrowedFd<'_>, offset: u64) -> bool {
    const FS_IOC_FIEMAP: libc::Ioctl = libc::_IOWR::<[u64; 4]>(b'f' as u32, 11);
    // A start, a length, and no room for extents.
    let mut request = [offset, 1, 0, 0];
    // SAFETY: `struct fiemap` is 32 bytes, and with no room for extents the kernel writes no more.
    let answer = checked(unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP, &raw mut request) });
    answer == Err(rustix::io::Errno::FBIG)
}
