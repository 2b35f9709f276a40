//! `/proc/self/fd`, through which an `O_PATH` descriptor is reopened or its file changed.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::path::DecInt;

use crate::error::{OsResult, SetupError};

pub(crate) struct ProcFds(OwnedFd);

impl ProcFds {
    pub(crate) fn open() -> Result<Self, SetupError> {
        rustix::fs::open("/proc/self/fd", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .map(Self)
            .map_err(|cause| {
                SetupError::new(format!("cannot open /proc/self/fd: {cause}; mount /proc"))
            })
    }

    /// Opens the same file anew, with this thread's rights to the file and whatever its path.
    pub(crate) fn reopen(&self, file: impl AsFd, flags: OFlags) -> OsResult<OwnedFd> {
        rustix::fs::openat(self, DecInt::from_fd(file), flags | OFlags::CLOEXEC, Mode::empty())
    }

    pub(crate) fn set_mode(&self, file: impl AsFd, mode: u32) -> OsResult<()> {
        let mode = Mode::from_raw_mode(mode & 0o7777);
        rustix::fs::chmodat(self, DecInt::from_fd(file), mode, AtFlags::empty())
    }

    pub(crate) fn path_of(&self, file: impl AsFd) -> OsResult<PathBuf> {
        let path = rustix::fs::readlinkat(self, DecInt::from_fd(file), Vec::new())?;
        Ok(OsString::from_vec(path.into_bytes()).into())
    }
}

impl AsFd for ProcFds {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A path to an open file, for calls that take neither a folder nor an `O_PATH` descriptor.
pub(crate) fn path_through_proc(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", DecInt::from_fd(file).as_str())
}
