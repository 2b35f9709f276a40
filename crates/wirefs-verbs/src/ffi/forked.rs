//! librdmacm opens each device once, and keeps it in a global. Linux refuses a forked child the use
//! of what its parent opened, so the child loads a copy of the library, which has globals of its own.

use std::ffi::{CStr, OsStr, c_void};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{MemfdFlags, memfd_create};

/// Copies the loaded library that holds `function`, and returns a path to the copy.
pub(super) fn copy_library(function: *const c_void) -> io::Result<String> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the call only fills `info`. On success the name is a string of the loader's, which
    // lasts as long as the library, and that is never unloaded.
    let name = unsafe {
        if libc::dladdr(function, info.as_mut_ptr()) == 0 {
            return Err(io::ErrorKind::NotFound.into());
        }
        CStr::from_ptr(info.assume_init().dli_fname)
    };
    let mut copy = File::from(memfd_create("librdmacm", MemfdFlags::CLOEXEC)?);
    io::copy(&mut File::open(OsStr::from_bytes(name.to_bytes()))?, &mut copy)?;
    // It stays open, since the loader would take a later copy of the same path for this one.
    Ok(format!("/proc/self/fd/{}", copy.into_raw_fd()))
}
