//! The kernel's own file handles (open_by_handle_at(2)).

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use super::checked;

const MAX_HANDLE_BYTES: usize = 128;
const OPEN_TREE_CLONE: libc::c_int = 1;

/// `struct file_handle`, with room for the longest.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct KernelHandle {
    length: u32,
    format: i32,
    bytes: [u8; MAX_HANDLE_BYTES],
}

impl KernelHandle {
    /// Rebuilds a handle from its [`format`](Self::format) and [`bytes`](Self::bytes).
    pub fn new(format: i32, bytes: &[u8]) -> Result<Self> {
        let mut handle = Self { length: bytes.len() as u32, format, bytes: [0; MAX_HANDLE_BYTES] };
        handle.bytes.get_mut(..bytes.len()).ok_or(Errno::INVAL)?.copy_from_slice(bytes);
        Ok(handle)
    }

    /// The handle of `name` in `folder`, or of `folder` itself if the name is empty. Follows no
    /// symbolic link. With `compare_only`, file systems that cannot open by handle give one too,
    /// from Linux 6.5 on.
    pub fn of(folder: BorrowedFd<'_>, name: &CStr, compare_only: bool) -> Result<Self> {
        Ok(Self::with_mount_id(folder, name, compare_only)?.0)
    }

    fn with_mount_id(
        folder: BorrowedFd<'_>,
        name: &CStr,
        compare_only: bool,
    ) -> Result<(Self, u64)> {
        let mut handle =
            Self { length: MAX_HANDLE_BYTES as u32, format: 0, bytes: [0; MAX_HANDLE_BYTES] };
        let mut mount_id: libc::c_int = 0;
        let flags = libc::AT_EMPTY_PATH | if compare_only { libc::AT_HANDLE_FID } else { 0 };
        // SAFETY: `handle` has the kernel's layout and as much room as its `length` says, and
        // `mount_id` is the `int` that the call fills.
        checked(unsafe {
            libc::syscall(
                libc::SYS_name_to_handle_at,
                folder.as_raw_fd(),
                name.as_ptr(),
                &raw mut handle,
                &raw mut mount_id,
                flags,
            )
        })?;
        Ok((handle, mount_id as u64))
    }

    pub fn format(&self) -> i32 {
        self.format
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length as usize]
    }
}

/// The id of the mount that a file is on, where its file system has handles.
pub fn mount_id(folder: BorrowedFd<'_>, name: &CStr) -> Result<u64> {
    Ok(KernelHandle::with_mount_id(folder, name, false)?.1)
}

/// Opens any file of the file system that `mount` is on. Needs
/// `CAP_DAC_READ_SEARCH`.
pub fn open_by_handle(
    mount: BorrowedFd<'_>,
    handle: &KernelHandle,
    flags: OFlags,
) -> Result<OwnedFd> {
    let flags = (flags | OFlags::CLOEXEC).bits();
    // SAFETY: `handle` has the kernel's layout, and its `length` never exceeds its room.
    let opened = checked(unsafe {
        libc::syscall(libc::SYS_open_by_handle_at, mount.as_raw_fd(), &raw const *handle, flags)
    })?;
    // SAFETY: the call returned a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(opened as i32) })
}

/// A private view of `folder` in which nothing is mounted below it. Needs `CAP_SYS_ADMIN`.
pub fn open_without_mounts(folder: BorrowedFd<'_>) -> Result<OwnedFd> {
    let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC | libc::AT_EMPTY_PATH;
    // SAFETY: the descriptor is open and the path is a C string, which the call only reads.
    let opened = checked(unsafe {
        libc::syscall(libc::SYS_open_tree, folder.as_raw_fd(), c"".as_ptr(), flags)
    })?;
    // SAFETY: the call returned a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(opened as i32) })
}
