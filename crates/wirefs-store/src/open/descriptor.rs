//! Descriptors, counted against their share of `RLIMIT_NOFILE`.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::fs::{Mode, OFlags};
use rustix::path::DecInt;
use rustix::process::{Resource, getrlimit};

use crate::{Result, SetupError};

/// The most descriptors that the cache holds, however high `RLIMIT_NOFILE` is.
const MAX_CACHED: usize = 32_768;

#[derive(Debug)]
pub(crate) struct Share {
    in_use: Arc<AtomicUsize>,
    pub(crate) limit: usize,
}

impl Share {
    fn new(limit: usize) -> Self {
        Self { in_use: Arc::default(), limit }
    }

    pub(crate) fn in_use(&self) -> usize {
        self.in_use.load(Relaxed)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.in_use() >= self.limit
    }

    pub(crate) fn count(&self, file: OwnedFd) -> Arc<Descriptor> {
        self.in_use.fetch_add(1, Relaxed);
        Arc::new(Descriptor { file, in_use: Arc::clone(&self.in_use) })
    }
}

#[derive(Debug)]
pub(crate) struct Descriptor {
    file: OwnedFd,
    in_use: Arc<AtomicUsize>,
}

impl AsFd for Descriptor {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.in_use.fetch_sub(1, Relaxed);
    }
}

pub(crate) struct Descriptors {
    pub(crate) cached: Share,
    pub(crate) locking: Share,
    /// `/proc/self/fd`, the only way to reopen an `O_PATH` descriptor or to change its file.
    folder: OwnedFd,
}

impl Descriptors {
    pub(crate) fn new() -> Result<Self, SetupError> {
        let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as usize;
        let folder =
            rustix::fs::open("/proc/self/fd", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
                .map_err(|cause| {
                    SetupError::new(format!("cannot open /proc/self/fd: {cause}; mount /proc"))
                })?;
        // Each time the kernel grows its table of descriptors, it stalls the caller for milliseconds.
        let highest = allowed.min(2 * MAX_CACHED) - 1;
        drop(rustix::io::fcntl_dupfd_cloexec(&folder, highest as i32));
        // The rest is left for connections, exports and calls under way.
        let cached = Share::new((allowed / 8 * 3).min(MAX_CACHED));
        Ok(Self { cached, locking: Share::new(allowed / 4), folder })
    }

    pub(crate) fn folder(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }

    /// Opens the same file anew, with this thread's rights to the file and whatever its path.
    pub(crate) fn reopen(&self, file: impl AsFd, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let flags = flags | OFlags::CLOEXEC;
        rustix::fs::openat(&self.folder, DecInt::from_fd(file), flags, Mode::empty())
    }

    pub(crate) fn set_mode(&self, file: impl AsFd, mode: u32) -> rustix::io::Result<()> {
        let mode = Mode::from_raw_mode(mode & 0o7777);
        rustix::fs::chmodat(&self.folder, DecInt::from_fd(file), mode, rustix::fs::AtFlags::empty())
    }

    pub(crate) fn path_of(&self, file: impl AsFd) -> Result<PathBuf> {
        let path = rustix::fs::readlinkat(&self.folder, DecInt::from_fd(file), Vec::new())?;
        Ok(OsString::from_vec(path.into_bytes()).into())
    }
}

/// A path to an open file, for calls that take neither a folder nor an `O_PATH` descriptor.
pub(crate) fn path_through_proc(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", DecInt::from_fd(file).as_str())
}
