//! The counters that each thread keeps, and their sum.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use wirefs_sys::sync::{LocalMutex, SharedMutex};

use crate::access::Peer;

/// Exports that get a label of their own. Later ones share one.
const LABELLED_EXPORTS_MAX: usize = 256;
/// Clients, users or files that one thread tells apart between two samples of `top`.
const TALLY_KEYS_MAX: usize = 4096;
/// Latencies fall into buckets that end at 4 µs, 16 µs and so on to 17 s, and one for the rest.
pub(super) const BUCKETS: usize = 13;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Read,
    Write,
    Commit,
    Getattr,
    Setattr,
    Lookup,
    Access,
    Readdir,
    Create,
    Remove,
    Rename,
    Open,
    Close,
    Lock,
    Copy,
    Xattr,
    Session,
    Mount,
    Other,
}

const OPERATION_LABELS: [&str; Operation::Other as usize + 1] = [
    "read", "write", "commit", "getattr", "setattr", "lookup", "access", "readdir", "create",
    "remove", "rename", "open", "close", "lock", "copy", "xattr", "session", "mount", "other",
];

/// Which export a call is counted under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ExportSlot(u16);

impl ExportSlot {
    pub const NONE: Self = Self(0);
    const OTHERS: Self = Self(1);
    const FIRST: usize = 2;
}

/// One answered call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub export: ExportSlot,
    pub peer: Peer,
    pub operation: Operation,
    /// File data moved.
    pub bytes: u64,
    pub failed: bool,
    pub uid: u32,
    /// The inode number, or 0.
    pub file: u64,
}

/// The calls of one kind, on one export and transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Series {
    pub calls: u64,
    pub errors: u64,
    pub bytes: u64,
    pub nanoseconds: u64,
    pub buckets: [u64; BUCKETS],
}

impl Series {
    pub fn bucket_end(index: usize) -> Option<Duration> {
        (index + 1 < BUCKETS).then(|| Duration::from_micros(4 << (2 * index)))
    }

    #[inline]
    fn observe(&mut self, latency: Duration) {
        let nanoseconds = latency.as_nanos() as u64;
        let bucket = (nanoseconds.saturating_sub(1) / 1000).max(1).ilog2() as usize / 2;
        self.nanoseconds = self.nanoseconds.wrapping_add(nanoseconds);
        self.buckets[bucket.min(BUCKETS - 1)] += 1;
    }

    fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.errors += other.errors;
        self.bytes = self.bytes.wrapping_add(other.bytes);
        self.nanoseconds = self.nanoseconds.wrapping_add(other.nanoseconds);
        self.buckets.iter_mut().zip(other.buckets).for_each(|(sum, count)| *sum += count);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Labels {
    pub export: String,
    pub transport: &'static str,
    pub operation: &'static str,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub calls: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
}

/// Who was busy since `top` last looked.
#[derive(Default)]
pub(super) struct Tallies {
    pub clients: FxHashMap<IpAddr, Tally>,
    pub users: FxHashMap<u32, Tally>,
    pub files: FxHashMap<(ExportSlot, u64), Tally>,
}

fn tally<K: Eq + Hash>(tallies: &mut FxHashMap<K, Tally>, key: K, more: Tally) {
    if tallies.len() >= TALLY_KEYS_MAX {
        // Keeping the busier half leaves room for a key that becomes busy later.
        let mut calls: Vec<u64> = tallies.values().map(|tally| tally.calls).collect();
        let median = *calls.select_nth_unstable(TALLY_KEYS_MAX / 2).1;
        tallies.retain(|_, tally| tally.calls > median);
    }
    let sum = tallies.entry(key).or_default();
    sum.calls += more.calls;
    sum.read_bytes += more.read_bytes;
    sum.written_bytes += more.written_bytes;
}

impl Tallies {
    fn count(&mut self, record: &Record) {
        let bytes = |operation| if record.operation == operation { record.bytes } else { 0 };
        let (read_bytes, written_bytes) = (bytes(Operation::Read), bytes(Operation::Write));
        let one = Tally { calls: 1, read_bytes, written_bytes };
        tally(&mut self.clients, record.peer.address.ip(), one);
        if record.export != ExportSlot::NONE {
            tally(&mut self.users, record.uid, one);
        }
        if record.file != 0 {
            tally(&mut self.files, (record.export, record.file), one);
        }
    }

    fn absorb(&mut self, other: Self) {
        other.clients.into_iter().for_each(|(key, more)| tally(&mut self.clients, key, more));
        other.users.into_iter().for_each(|(key, more)| tally(&mut self.users, key, more));
        other.files.into_iter().for_each(|(key, more)| tally(&mut self.files, key, more));
    }
}

/// By transport, then by operation.
type ExportSeries = [[Series; OPERATION_LABELS.len()]; 2];

#[derive(Default)]
struct Counts {
    /// By slot, and made on first use.
    exports: Vec<Option<Box<ExportSeries>>>,
    tallies: Tallies,
}

impl Counts {
    #[inline]
    fn export(&mut self, slot: usize) -> &mut ExportSeries {
        if self.exports.len() <= slot {
            self.exports.resize(slot + 1, None);
        }
        self.exports[slot].get_or_insert_default()
    }

    fn add_series(&mut self, other: &Self) {
        for (slot, series) in other.exports.iter().enumerate() {
            let Some(series) = series else { continue };
            let sums = self.export(slot).as_flattened_mut();
            sums.iter_mut().zip(series.as_flattened()).for_each(|(sum, more)| sum.add(more));
        }
    }
}

#[derive(Default)]
struct Threads {
    live: Vec<Arc<LocalMutex<Counts>>>,
    ended: Counts,
}

/// Every call reads this, and it changes only when a viewer comes or goes.
#[derive(Default)]
#[repr(align(128))]
struct Audience {
    wants_latency: bool,
    viewers: AtomicUsize,
}

/// Hands out meters, and adds them up.
#[derive(Default)]
pub(crate) struct Watch {
    audience: Arc<Audience>,
    threads: Arc<SharedMutex<Threads>>,
    paths: SharedMutex<Vec<PathBuf>>,
}

/// While one exists, calls are timed and put down to their client, user and file.
pub(super) struct Viewer(Arc<Audience>);

impl Drop for Viewer {
    fn drop(&mut self) {
        self.0.viewers.fetch_sub(1, Relaxed);
    }
}

impl Watch {
    pub fn new(wants_latency: bool) -> Self {
        let audience = Arc::new(Audience { wants_latency, ..Audience::default() });
        Self { audience, ..Self::default() }
    }

    /// One for each thread.
    pub fn meter(&self) -> Meter {
        let counts = Arc::<LocalMutex<Counts>>::default();
        self.threads.lock().live.push(counts.clone());
        Meter { counts, audience: self.audience.clone(), threads: self.threads.clone() }
    }

    /// A path keeps its slot when it is removed, so that its counters never fall.
    pub fn export_slot(&self, path: &Path) -> ExportSlot {
        let mut paths = self.paths.lock();
        let index = paths.iter().position(|known| known == path).unwrap_or(paths.len());
        if index >= LABELLED_EXPORTS_MAX {
            return ExportSlot::OTHERS;
        }
        if index == paths.len() {
            paths.push(path.to_owned());
        }
        ExportSlot((ExportSlot::FIRST + index) as u16)
    }

    pub(super) fn path(&self, slot: ExportSlot) -> Option<PathBuf> {
        self.paths.lock().get(usize::from(slot.0).checked_sub(ExportSlot::FIRST)?).cloned()
    }

    pub(super) fn label(&self, slot: ExportSlot) -> String {
        let fallback = if slot == ExportSlot::NONE { "none" } else { "others" };
        self.path(slot).map_or(fallback.to_owned(), |path| crate::config::escaped(&path))
    }

    pub(super) fn view(&self) -> Viewer {
        self.audience.viewers.fetch_add(1, Relaxed);
        Viewer(self.audience.clone())
    }

    /// Every series that has had a call.
    pub(super) fn totals(&self) -> BTreeMap<Labels, Series> {
        let mut sum = Counts::default();
        {
            let threads = self.threads.lock();
            sum.add_series(&threads.ended);
            threads.live.iter().for_each(|counts| sum.add_series(&counts.lock()));
        }
        let mut totals = BTreeMap::new();
        for (slot, transports) in sum.exports.iter().enumerate() {
            let Some(transports) = transports else { continue };
            let export = self.label(ExportSlot(slot as u16));
            for (transport, operations) in ["tcp", "rdma"].into_iter().zip(transports.iter()) {
                let used =
                    OPERATION_LABELS.into_iter().zip(operations).filter(|(_, it)| it.calls > 0);
                for (operation, series) in used {
                    totals.insert(Labels { export: export.clone(), transport, operation }, *series);
                }
            }
        }
        totals
    }

    /// Calls, bytes read and bytes written, since the start.
    pub fn calls_and_bytes(&self) -> [u64; 3] {
        self.totals().iter().fold([0; 3], |[calls, read, written], (labels, series)| {
            let bytes_of = |operation| if labels.operation == operation { series.bytes } else { 0 };
            [calls + series.calls, read + bytes_of("read"), written + bytes_of("write")]
        })
    }

    pub(super) fn take_tallies(&self) -> Tallies {
        let mut threads = self.threads.lock();
        let mut sum = std::mem::take(&mut threads.ended.tallies);
        for counts in &threads.live {
            let tallies = std::mem::take(&mut counts.lock().tallies);
            sum.absorb(tallies);
        }
        sum
    }
}

/// One thread's counters. Only a scrape ever contends for their lock.
pub(crate) struct Meter {
    counts: Arc<LocalMutex<Counts>>,
    audience: Arc<Audience>,
    threads: Arc<SharedMutex<Threads>>,
}

impl Meter {
    /// The time at which a call starts, if anyone wants latencies.
    #[inline]
    pub fn start(&self) -> Option<Instant> {
        (self.audience.wants_latency || self.audience.viewers.load(Relaxed) > 0).then(Instant::now)
    }

    #[inline]
    pub fn record(&mut self, record: &Record, started: impl Into<Option<Instant>>) {
        let mut counts = self.counts.lock();
        let series = &mut counts.export(record.export.0.into())[usize::from(record.peer.rdma)]
            [record.operation as usize];
        series.calls += 1;
        series.errors += u64::from(record.failed);
        series.bytes = series.bytes.wrapping_add(record.bytes);
        if let Some(started) = started.into() {
            series.observe(started.elapsed());
        }
        if self.audience.viewers.load(Relaxed) > 0 {
            counts.tallies.count(record);
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let mut threads = self.threads.lock();
        threads.live.retain(|counts| !Arc::ptr_eq(counts, &self.counts));
        let mut counts = self.counts.lock();
        threads.ended.add_series(&counts);
        threads.ended.tallies.absorb(std::mem::take(&mut counts.tallies));
    }
}
