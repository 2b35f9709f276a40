//! Keeps the disk busy, in order, ahead of sequential readers and behind sequential writers.
//!
//! Asking the disk blocks once its queue is full, so a short-lived helper thread does it.

use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::*};

use rustix::fs::{Advice, fadvise};
use wirefs_sys::files::start_write_back;

use super::direct::{note_cached, outgrows_cache};
use super::io::{Residency, residency};
use crate::open::thread_files::ThreadFile;
use crate::streams::{Side, Streams};

/// Helper threads in the whole process. Past that, streams go at the pace of their requests.
const MAX_HELPERS: usize = 64;
/// Smaller writes are not watched. Clients gather buffered data into larger ones.
const MIN_STREAMED_WRITE_BYTES: u64 = 32 << 10;
const WRITE_BACK_STEP_BYTES: u64 = 4 << 20;
/// How much stays cached behind the reader of a file that is too large for the cache.
const KEPT_BEHIND_BYTES: u64 = 256 << 20;

static HELPERS: AtomicUsize = AtomicUsize::new(0);

impl ThreadFile {
    /// Whether a read has to be shown to [`read_ahead`](Self::read_ahead), even if it is in memory.
    #[inline]
    pub(crate) fn covers_marker(&self, request: &Range<u64>) -> bool {
        self.file.streams.get().is_some_and(|streams| streams.markers_in(request).next().is_some())
    }

    /// Call on a worker, before a read that is not in memory or that covers a marker.
    pub(crate) fn read_ahead(self: &Arc<Self>, request: Range<u64>, file_size: u64) {
        note_cached(&self.file, &request);
        let streams = self.file.streams();
        streams.markers_in(&request).for_each(|marker| marker.store(0, Relaxed));
        let mut pattern = streams.reads.pattern.lock();
        let Some(index) = pattern.observe(request.clone()) else { return };
        let is_alone = pattern.sequential_count() == 1;
        let stream = &mut pattern.streams[index];
        let wanted_before = stream.pending.end;
        let marker = stream.look_ahead(file_size);
        let (span, pending) = (stream.span.clone(), stream.pending.clone());
        if pending.end == wanted_before && pending.start >= request.end {
            return;
        }
        if self.holds_in_memory(&pending) {
            stream.pending.start = pending.end;
            return;
        }
        streams.markers[index].store(marker, Relaxed);
        drop(pattern);

        // If the reader has caught up, its data still waits its turn.
        let up_to_request =
            |at, wanted: &Range<u64>| (at == index && wanted.start < request.end).then_some(0);
        if pending.start < request.end {
            while self.ask_to_read(up_to_request) {}
        }
        // Staying with the lowest stream until it is satisfied spares the disk seeks.
        self.start_helper(
            |streams| &streams.reads,
            |view| view.ask_to_read(|_, wanted| Some(wanted.start)),
        );
        if is_alone && outgrows_cache(file_size) {
            let behind = span.end.saturating_sub(KEPT_BEHIND_BYTES);
            let start = behind.saturating_sub(2 * (pending.end - wanted_before)).max(span.start);
            self.advise(start..behind, Advice::DontNeed);
        }
    }

    fn ask_to_read(&self, rank: impl Fn(usize, &Range<u64>) -> Option<u64>) -> bool {
        let streams = self.file.streams();
        let _in_order = streams.asking.lock();
        let range = streams.reads.take(self.file.volume.traits.read_ahead_step, rank);
        let range = range.inspect(|range| note_cached(&self.file, range));
        range.map(|range| self.advise(range, Advice::WillNeed)).is_some()
    }

    fn advise(&self, range: Range<u64>, advice: Advice) {
        if let Some(length) = NonZeroU64::new(range.end.saturating_sub(range.start)) {
            let _ = fadvise(self, range.start, Some(length), advice);
        }
    }

    /// Whether all of a range is in the page cache, or on its way there. False before Linux 6.5.
    pub(crate) fn holds_in_memory(&self, range: &Range<u64>) -> bool {
        !range.is_empty() && residency(self, range) == Some(Residency::All)
    }

    /// Call before an unstable write. Cached data that is overwritten by a client that has not yet
    /// committed is likely to be overwritten again, so it is left to the kernel's own pace.
    pub(crate) fn wants_write_behind(&self, request: &Range<u64>) -> bool {
        request.end - request.start >= MIN_STREAMED_WRITE_BYTES
            && self.file.volume.traits.shows_cache
            && (self.file.syncs.has_run() || !self.holds_in_memory(request))
    }

    /// Call on a worker, after such a write. Starts the disk on what a stream has left behind, so
    /// that its commit has little to wait for.
    pub(crate) fn write_behind(self: &Arc<Self>, request: Range<u64>, file_size: u64) {
        let streams = self.file.streams();
        // More than the file holds: it is being written over and over, so the disk would work in vain.
        if streams.written_back.load(Relaxed) > file_size.max(request.end) {
            return;
        }
        let mut pattern = streams.writes.pattern.lock();
        let Some(index) = pattern.observe(request) else { return };
        let stream = &mut pattern.streams[index];
        let behind = stream.span.end / WRITE_BACK_STEP_BYTES * WRITE_BACK_STEP_BYTES;
        let behind = behind.saturating_sub(WRITE_BACK_STEP_BYTES);
        if behind > stream.pending.end {
            streams.written_back.fetch_add(behind - stream.pending.end, Relaxed);
            stream.pending.end = behind;
            drop(pattern);
            self.start_helper(|streams| &streams.writes, Self::ask_to_write);
        }
    }

    fn ask_to_write(&self) -> bool {
        let range =
            self.file.streams().writes.take(WRITE_BACK_STEP_BYTES, |_, wanted| Some(wanted.start));
        // A failure shows at the next sync.
        range
            .map(|range| start_write_back(self.as_fd(), range.start, range.end - range.start))
            .is_some()
    }

    /// Has a thread repeat `step` until it finds nothing to do, unless one is doing so.
    fn start_helper(self: &Arc<Self>, side: fn(&Streams) -> &Side, step: fn(&Self) -> bool) {
        if side(self.file.streams()).has_helper.swap(true, AcqRel) {
            return;
        }
        let finish = move |view: &Self| {
            side(view.file.streams()).has_helper.store(false, Release);
            HELPERS.fetch_sub(1, Relaxed);
        };
        let view = Arc::clone(self);
        let work = move || {
            while step(&view) && !view.file.is_closing() {}
            finish(&view);
        };
        let has_room = HELPERS.fetch_add(1, Relaxed) < MAX_HELPERS;
        if !has_room
            || std::thread::Builder::new().name("wirefs-stream".into()).spawn(work).is_err()
        {
            finish(self);
        }
    }
}
