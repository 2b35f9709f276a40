//! Decides where a read gets its data.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use wirefs_sys::Patience;

use super::direct;
use super::io::{Residency, residency};
use super::plan::Asker;
use crate::context::Context;
use crate::files::traits::Medium;
use crate::open::thread_files::Authorised;

/// Smaller reads are simply tried: asking what is in memory would cost as much as the read.
const MIN_PROBED_READ_BYTES: u64 = 32 << 10;
/// Trying one starts the disk, though. So after a miss in a large file, this many ask first.
const PROBES_AFTER_MISS: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReadRoute {
    /// The file lives in memory, so a plain read cannot wait.
    Memory,
    /// It is likely to be in the page cache: try with `RWF_NOWAIT`, and then ask [`after_miss`].
    Cache,
    /// From the disk into the page cache, as a plan for the loop.
    Disk,
    /// From the disk and past the page cache, as a plan or on a worker.
    Direct,
    /// Through the page cache on a worker, which moves the read-ahead on if this is a stream.
    ReadAhead,
}

#[inline]
pub(super) fn choose(
    cx: &Context<'_>,
    file: &Authorised,
    offset: u64,
    buffer: &[u8],
    asker: Asker,
) -> ReadRoute {
    let (view, traits) = (&file.view, &file.view.file.volume.traits);
    let request = offset..offset + buffer.len() as u64;
    let within = offset..request.end.min(file.recent_size);
    let may_go_direct = || direct::suits_read(file, offset, buffer);
    match traits.medium {
        Medium::Memory => return ReadRoute::Memory,
        _ if traits.shows_cache => {}
        _ if traits.is_cluster && may_go_direct() && direct::is_deep(file, &request, asker) => {
            return ReadRoute::Direct;
        }
        _ => return ReadRoute::ReadAhead,
    }
    if view.covers_marker(&request) {
        return ReadRoute::ReadAhead;
    }
    let is_large = within.end.saturating_sub(offset) >= MIN_PROBED_READ_BYTES;
    let has_missed = view.file.streams.get().is_some_and(|streams| {
        streams.probes_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    });
    if within.is_empty() || !(is_large || has_missed) {
        return ReadRoute::Cache;
    }
    // Trying a large read would ask the disk out of order, and a quick disk answers within the
    // call, which hides the stream.
    match residency(view, &within) {
        Some(Residency::All) => ReadRoute::Cache,
        Some(Residency::None) if may_go_direct() => {
            view.file.streams().probes_left.store(PROBES_AFTER_MISS, Relaxed);
            directly_unless_a_stream_needs_read_ahead(file, &request, asker)
        }
        Some(_) if is_large => ReadRoute::ReadAhead,
        Some(_) => after_miss(cx, file, &request, asker),
        // Before Linux 6.5, only a file that cannot be cached is worth the guess.
        None if is_large && direct::outgrows_cache(file.recent_size) && may_go_direct() => {
            directly_unless_a_stream_needs_read_ahead(file, &request, asker)
        }
        None => ReadRoute::Cache,
    }
}

/// For a read that goes through the page cache, and is not all there.
pub(super) fn after_miss(
    cx: &Context<'_>,
    file: &Authorised,
    request: &Range<u64>,
    asker: Asker,
) -> ReadRoute {
    let streams = file.view.file.streams();
    if direct::is_large(file.recent_size) {
        streams.probes_left.store(PROBES_AFTER_MISS, Relaxed);
    }
    let is_for_loop = cx.patience == Patience::Inline
        && asker.runs_plans
        && request.end - request.start < MIN_PROBED_READ_BYTES;
    if is_for_loop && streams.reads.pattern.lock().observe(request.clone()).is_none() {
        ReadRoute::Disk
    } else {
        ReadRoute::ReadAhead
    }
}

/// A stream needs it if its client keeps too little in flight, or if several would make a disk seek.
fn directly_unless_a_stream_needs_read_ahead(
    file: &Authorised,
    request: &Range<u64>,
    asker: Asker,
) -> ReadRoute {
    let open_file = &file.view.file;
    let mut pattern = open_file.streams().reads.pattern.lock();
    let Some(index) = pattern.observe(request.clone()) else { return ReadRoute::Direct };
    let may_seek = pattern.sequential_count() > 1 && !open_file.volume.traits.reads_directly;
    if may_seek || !direct::is_deep(file, request, asker) {
        return ReadRoute::ReadAhead;
    }
    let stream = &mut pattern.streams[index];
    stream.pending = stream.span.end..stream.span.end;
    ReadRoute::Direct
}
