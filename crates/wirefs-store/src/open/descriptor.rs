//! Descriptors, counted against their part of `RLIMIT_NOFILE`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};

/// The most descriptors that the cache holds, however high `RLIMIT_NOFILE` is.
const MAX_CACHED: usize = 32_768;

#[derive(Debug)]
pub(crate) struct Allowance {
    in_use: Arc<AtomicUsize>,
    pub(crate) limit: usize,
}

impl Allowance {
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
        Arc::new(Descriptor { file, _counted: Counted(Arc::clone(&self.in_use)) })
    }
}

#[derive(Debug)]
pub(crate) struct Descriptor {
    file: OwnedFd,
    _counted: Counted,
}

impl AsFd for Descriptor {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[derive(Debug)]
struct Counted(Arc<AtomicUsize>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

pub(crate) struct Descriptors {
    pub(crate) cached: Allowance,
    pub(crate) locking: Allowance,
    pub(crate) leasing: Allowance,
}

impl Descriptors {
    pub(crate) fn new(any: BorrowedFd<'_>) -> Self {
        let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as usize;
        // Each time the kernel grows its table of descriptors, it stalls the caller for milliseconds.
        let highest = allowed.min(2 * MAX_CACHED) - 1;
        drop(rustix::io::fcntl_dupfd_cloexec(any, highest as i32));
        // Connections may take a half, which leaves a sixteenth for exports and calls under way.
        let cached = Allowance::new((allowed / 8).min(MAX_CACHED));
        Self { cached, locking: Allowance::new(allowed / 4), leasing: Allowance::new(allowed / 16) }
    }
}
