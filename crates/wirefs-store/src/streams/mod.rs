//! What is known of how one file is being read and written.

pub(crate) mod pattern;

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use wirefs_sys::files::FileMapping;
use wirefs_sys::sync::SharedMutex;

use pattern::{MAX_STREAMS, Pattern};

/// With this much in flight, a disk is never idle.
const DEEP_BYTES: u64 = 4 << 20;
const TRIAL_REQUESTS: u32 = 16;
const REQUESTS_PER_TRIAL: u32 = 1024;

/// A file's streams in one direction.
#[derive(Default)]
pub(crate) struct Side {
    pub(crate) pattern: SharedMutex<Pattern>,
    pub(crate) has_helper: AtomicBool,
}

pub(crate) type DirectFile = Arc<dyn AsFd + Send + Sync>;

/// A file's direct I/O in one direction.
#[derive(Default)]
pub(crate) struct Direct {
    pub(crate) file: OnceLock<DirectFile>,
    /// By the file system, or by the disk's alignment.
    pub(crate) is_refused: AtomicBool,
    pub(crate) in_flight_bytes: AtomicU64,
    /// Requests in a row that found little in flight.
    shallow: AtomicU32,
}

impl Direct {
    /// Whether a request's client keeps the disk busy by itself. Every burst starts shallow, so
    /// each client gets a trial, and another now and then.
    pub(crate) fn note_depth(&self, request_bytes: u64, client_bytes: u64) -> bool {
        if (self.in_flight_bytes.load(Relaxed) + request_bytes).max(client_bytes) >= DEEP_BYTES {
            self.shallow.store(0, Relaxed);
            return true;
        }
        self.shallow.fetch_add(1, Relaxed) % REQUESTS_PER_TRIAL < TRIAL_REQUESTS
    }
}

#[derive(Default)]
pub(crate) struct Streams {
    pub(crate) reads: Side,
    pub(crate) writes: Side,
    /// For reading, and for writing.
    pub(crate) direct: [Direct; 2],
    /// How many small reads are still to ask what is in memory before they try.
    pub(crate) probes_left: AtomicU32,
    /// On a cluster file system, the size that a worker last saw.
    pub(crate) cluster_size: AtomicU64,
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
