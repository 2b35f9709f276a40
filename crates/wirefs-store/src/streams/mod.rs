//! What is known of how one file is being read and written.

pub(crate) mod pattern;

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use wirefs_sys::files::FileMapping;
use wirefs_sys::sync::SharedMutex;

use pattern::{MAX_STREAMS, Pattern};

/// A file's streams in one direction.
#[derive(Default)]
pub(crate) struct Side {
    pub(crate) pattern: SharedMutex<Pattern>,
    pub(crate) has_helper: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Direct {
    pub(crate) waiting_bytes: AtomicU64,
    /// `None` if the file system refused to open it so.
    pub(crate) file: OnceLock<Option<Arc<dyn AsFd + Send + Sync>>>,
}

#[derive(Default)]
pub(crate) struct Streams {
    pub(crate) reads: Side,
    pub(crate) writes: Side,
    pub(crate) direct: Direct,
    /// The bytes written back early since the last sync.
    pub(crate) written_back: AtomicU64,
    /// Held while the disk is asked to read, so that it is asked in order.
    pub(crate) asking: SharedMutex<()>,
    /// An offset by stream, or 0. The read that covers one goes to a worker, to move the read-ahead
    /// on. So all the other reads that find their data in memory write nothing that loops share.
    pub(crate) markers: [AtomicU64; MAX_STREAMS],
}

impl Streams {
    /// The read-ahead markers that a read covers.
    #[inline]
    pub(crate) fn markers_in(&self, request: &Range<u64>) -> impl Iterator<Item = &AtomicU64> {
        self.markers.iter().filter(|marker| {
            let offset = marker.load(Relaxed);
            offset != 0 && request.contains(&offset)
        })
    }

    /// Lets ranges that were written back early be so again.
    pub(crate) fn note_sync(&self) {
        self.written_back.store(0, Relaxed);
    }
}

#[derive(Default)]
#[repr(align(64))]
pub(crate) struct ParallelWrites {
    pub(crate) writers: AtomicUsize,
    pub(crate) mapped_bytes: AtomicU64,
    pub(crate) mapping: OnceLock<Option<FileMapping>>,
}

impl Side {
    /// Takes up to `step` bytes that a stream wants, from the one that `rank`s first.
    pub(crate) fn take(
        &self,
        step: u64,
        rank: impl Fn(usize, &Range<u64>) -> Option<u64>,
    ) -> Option<Range<u64>> {
        let mut pattern = self.pattern.lock();
        let wanting = pattern.streams.iter_mut().enumerate().filter(|(_, s)| !s.pending.is_empty());
        let ranked =
            wanting.filter_map(|(index, stream)| Some((rank(index, &stream.pending)?, stream)));
        let pending = &mut ranked.min_by_key(|(rank, _)| *rank)?.1.pending;
        let taken = pending.start..pending.end.min(pending.start + step);
        pending.start = taken.end;
        Some(taken)
    }
}
