//! Reads a stream straight from the disk, where the page cache could only cost.
//!
//! That takes a file too large to stay cached, a disk that does not seek, and a client that keeps
//! enough reads in flight to stand in for read-ahead.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::OFlags;
use wirefs_sys::buffer::PAGE_BYTES;
use wirefs_sys::files::cached_pages;

use super::io::read_cached;
use crate::context::Context;
use crate::open::thread_files::{Authorised, ThreadFile};
use crate::steps::opening;

/// Smaller requests would leave the disk with more of them than read-ahead does.
const MIN_REQUEST_BYTES: usize = 256 << 10;
/// With this much in flight, a solid-state disk is never idle.
const DEEP_BYTES: u64 = 4 << 20;

/// A read that waits for the disk, and could go past the cache.
pub(crate) struct Waiting<'a> {
    view: &'a ThreadFile,
    bytes: u64,
    pub(crate) is_deep: bool,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.view.file.streams().direct.waiting_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// Whether reading a file to its end would push most else out of the page cache.
#[inline]
pub(super) fn outgrows_cache(file_bytes: u64) -> bool {
    static HALF_OF_MEMORY: LazyLock<u64> = LazyLock::new(|| {
        let system = rustix::system::sysinfo();
        system.totalram * u64::from(system.mem_unit) / 2
    });
    file_bytes > *HALF_OF_MEMORY
}

impl Authorised {
    /// Whether a read has the shape for direct I/O, and none of its data is in memory.
    #[inline]
    pub(crate) fn may_read_directly(&self, offset: u64, buffer: &[u8]) -> bool {
        let (traits, end) = (&self.view.file.volume.traits, offset + buffer.len() as u64);
        buffer.len() >= MIN_REQUEST_BYTES
            && traits.reads_directly
            && outgrows_cache(self.recent_size)
            && end <= self.recent_size
            && (offset as usize | buffer.len() | buffer.as_ptr().addr()).is_multiple_of(PAGE_BYTES)
            && self.view.holds_none_of(offset..end)
    }
}

impl ThreadFile {
    /// A read with `RWF_NOWAIT` may start read-ahead, so that is only for kernels before 6.5.
    fn holds_none_of(&self, range: Range<u64>) -> bool {
        cached_pages(self.as_fd(), range.start, range.end - range.start)
            .map_or_else(|_| read_cached(self, range.start, &mut [0]).is_err(), |pages| pages == 0)
    }

    pub(crate) fn wait_for(&self, bytes: u64) -> Waiting<'_> {
        let others = self.file.streams().direct.waiting_bytes.fetch_add(bytes, Relaxed);
        Waiting { view: self, bytes, is_deep: others + bytes >= DEEP_BYTES }
    }
}

/// How many bytes it read. The usual way reads the rest, and reports any error.
pub(crate) fn read_directly(
    cx: &Context<'_>,
    view: &ThreadFile,
    offset: u64,
    buffer: &mut [u8],
) -> usize {
    let open = || {
        let file = opening::open_as_server(cx, &view.file, OFlags::RDONLY | OFlags::DIRECT).ok()?;
        Some(cx.store().open.descriptors.cached.count(file) as _)
    };
    let file = view.file.streams().direct.file.get_or_init(open).as_ref();
    file.and_then(|file| rustix::io::pread(file, buffer, offset).ok()).unwrap_or(0)
}
