//! When data goes straight to or from the disk, because the page cache could only cost.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustc_hash::FxBuildHasher;
use rustix::fs::OFlags;
use rustix::io::Errno;
use wirefs_sys::buffer::PAGE_BYTES;

use super::io::{Residency, residency};
use super::plan::Asker;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::open::file::{Direction, OpenFile};
use crate::open::thread_files::{Authorised, ThreadFile};
use crate::steps::opening;
use crate::streams::DirectFile;

/// Smaller files are read through the cache, since many clients often want the same one.
const MIN_READ_FILE_BYTES: u64 = 1 << 30;
/// And written through it, since they are often read back soon.
const MIN_WRITTEN_FILE_BYTES: u64 = 128 << 20;
/// Smaller writes are better gathered by the cache.
const MIN_WRITE_BYTES: usize = 256 << 10;
const STREAM_STEP_BYTES: u64 = 1 << 20;

/// Marks of what was lately read past the cache. What is asked for again goes through the cache,
/// so that data that is used over and over ends up there, as under any other server.
static READ_ONCE: [AtomicU32; 1 << 18] = [const { AtomicU32::new(0) }; 1 << 18];

static MEMORY_BYTES: LazyLock<u64> = LazyLock::new(|| {
    let system = rustix::system::sysinfo();
    system.totalram * u64::from(system.mem_unit)
});

/// Whether reading a file to its end would push most else out of the page cache.
#[inline]
pub(super) fn outgrows_cache(file_bytes: u64) -> bool {
    file_bytes > *MEMORY_BYTES / 2
}

#[inline]
pub(super) fn is_large(file_bytes: u64) -> bool {
    file_bytes >= MIN_READ_FILE_BYTES || outgrows_cache(file_bytes)
}

fn is_aligned(offset: u64, bytes: &[u8]) -> bool {
    (offset as usize | bytes.len() | bytes.as_ptr().addr()).is_multiple_of(PAGE_BYTES)
}

/// A place in [`READ_ONCE`], and what stands there for this offset of this file.
fn mark_of(file: &OpenFile, offset: u64) -> (&'static AtomicU32, u32) {
    let hash = FxBuildHasher.hash_one((file.id(), offset)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (&READ_ONCE[(hash >> 40) as usize % READ_ONCE.len()], (hash >> 8) as u32 | 1)
}

/// Whether a read that is not in memory may go past the cache.
pub(super) fn suits_read(file: &Authorised, offset: u64, buffer: &[u8]) -> bool {
    let (open_file, size) = (&file.view.file, file.recent_size);
    let is_repeat = || {
        let (place, mark) = mark_of(open_file, offset);
        place.load(Relaxed) == mark
    };
    is_large(size)
        && offset + buffer.len() as u64 <= size
        && is_aligned(offset, buffer)
        && !open_file.streams().direct[Direction::Read as usize].is_refused.load(Relaxed)
        && (outgrows_cache(size) || !is_repeat())
}

pub(super) fn note_read(file: &Authorised, offset: u64) {
    let (place, mark) = mark_of(&file.view.file, offset);
    place.store(mark, Relaxed);
}

/// Forgets that a stream once passed `range`, which is now going into the cache. If it is ever
/// missed there, the cache did not keep it.
pub(super) fn note_cached(file: &OpenFile, range: &Range<u64>) {
    let first = range.start / STREAM_STEP_BYTES * STREAM_STEP_BYTES;
    for offset in (first..range.end).step_by(STREAM_STEP_BYTES as usize) {
        let (place, mark) = mark_of(file, offset);
        let _ = place.compare_exchange(mark, 0, Relaxed, Relaxed);
    }
}

/// Whether the client keeps enough reads in flight to stand in for read-ahead.
pub(super) fn is_deep(file: &Authorised, request: &Range<u64>, asker: Asker) -> bool {
    let reads = &file.view.file.streams().direct[Direction::Read as usize];
    reads.note_depth(request.end - request.start, asker.client_bytes)
}

#[inline]
pub(super) fn is_large_write(data: &[u8]) -> bool {
    data.len() >= MIN_WRITE_BYTES
}

/// Whether a large, unstable write that will be committed may go past the cache.
pub(super) fn suits_write(file: &Authorised, offset: u64, data: &[u8], asker: Asker) -> bool {
    let (open_file, request) = (&file.view.file, offset..offset + data.len() as u64);
    let writes = || &open_file.streams().direct[Direction::Write as usize];
    open_file.volume.traits.writes_directly
        && offset.max(file.recent_size) >= MIN_WRITTEN_FILE_BYTES
        && !file.is_set_id
        && is_aligned(offset, data)
        && !writes().is_refused.load(Relaxed)
        && residency(&file.view, &request).is_none_or(|cached| cached == Residency::None)
        && writes().note_depth(data.len() as u64, asker.client_bytes)
}

/// The file's descriptor for direct I/O. `None` if there is none to be had.
pub(super) fn open(
    cx: &Context<'_>,
    view: &ThreadFile,
    direction: Direction,
) -> Result<Option<DirectFile>> {
    let (direct, descriptors) =
        (&view.file.streams().direct[direction as usize], &cx.store().open.descriptors.cached);
    if direct.file.get().is_none() {
        match opening::open_as_server(cx, &view.file, direction.flags() | OFlags::DIRECT) {
            Ok(opened) => drop(direct.file.set(descriptors.count(opened))),
            Err(Error::WouldBlock) => return Err(Error::WouldBlock),
            Err(Error::Os(Errno::INVAL)) => direct.is_refused.store(true, Relaxed),
            Err(_) => {}
        }
    }
    Ok(direct.file.get().cloned())
}
