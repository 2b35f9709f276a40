//! What `wirefs top` shows: rates over the time between two samples.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::file_names::FileNames;
use super::meter::{Labels, Series, Tally, Viewer};
use super::{Busy, ClusterStatus, Load};
use crate::server::Running;

const ROWS_MAX: usize = 50;
/// Viewers that ask sooner than this after one another share a sample.
const SAMPLE_TIME_MIN: Duration = Duration::from_millis(100);
/// To rank a busy row, a call counts as much as this much data.
const BYTES_PER_CALL: f64 = 16384.0;

/// What a server did between two samples. Each list has its busiest row first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Activity {
    pub seconds: f64,
    pub load: Load,
    pub total: Busy,
    /// Seconds that calls spent waiting for a worker, per second.
    pub queue_share: f64,
    /// Seconds that calls spent in workers, mostly on the disk, per second.
    pub disk_share: f64,
    /// Seconds that calls spent waiting for the network, per second.
    pub wire_share: f64,
    /// By export and transport.
    pub exports: Vec<Busy>,
    pub operations: Vec<Busy>,
    pub clients: Vec<Busy>,
    pub users: Vec<Busy>,
    pub files: Vec<Busy>,
    /// Of a cluster, over each one's last beat.
    pub members: Vec<Busy>,
}

#[derive(Clone, Copy, Default)]
struct Sum {
    tally: Tally,
    errors: u64,
    timed_calls: u64,
    nanoseconds: u64,
}

impl Sum {
    fn add(&mut self, labels: &Labels, now: &Series, before: &Series) {
        let bytes = now.bytes.wrapping_sub(before.bytes);
        self.tally.calls += now.calls - before.calls;
        self.tally.read_bytes += if labels.operation == "read" { bytes } else { 0 };
        self.tally.written_bytes += if labels.operation == "write" { bytes } else { 0 };
        self.errors += now.errors - before.errors;
        self.timed_calls += now.buckets.iter().sum::<u64>() - before.buckets.iter().sum::<u64>();
        self.nanoseconds += now.nanoseconds.wrapping_sub(before.nanoseconds);
    }

    fn rates(&self, name: String, seconds: f64) -> Busy {
        let mean = self.nanoseconds as f64 / 1e9 / self.timed_calls as f64;
        Busy {
            errors_per_second: Some(self.errors as f64 / seconds),
            mean_latency_seconds: (self.timed_calls > 0).then_some(mean),
            ..rates(name, self.tally, seconds)
        }
    }
}

fn rates(name: String, tally: Tally, seconds: f64) -> Busy {
    Busy {
        name,
        operations_per_second: tally.calls as f64 / seconds,
        read_bytes_per_second: tally.read_bytes as f64 / seconds,
        written_bytes_per_second: tally.written_bytes as f64 / seconds,
        ..Busy::default()
    }
}

fn busiest(rows: impl Iterator<Item = Busy>) -> Vec<Busy> {
    let weight = |row: &Busy| {
        let bytes = row.read_bytes_per_second + row.written_bytes_per_second;
        row.operations_per_second * BYTES_PER_CALL + bytes
    };
    let mut rows: Vec<Busy> = rows.filter(|row| row.operations_per_second > 0.0).collect();
    rows.sort_by(|a, b| weight(b).total_cmp(&weight(a)).then_with(|| a.name.cmp(&b.name)));
    rows.truncate(ROWS_MAX);
    rows
}

struct Snapshot {
    at: Instant,
    totals: BTreeMap<Labels, Series>,
    /// In the queue, on the disk and on the wire.
    waits_ns: [u64; 3],
}

impl Snapshot {
    fn of(running: &Running) -> Self {
        let mut waits_ns = [0; 3];
        for counters in &running.loops {
            let waits = [&counters.queue_ns, &counters.worker_ns, &counters.wire_ns];
            waits_ns.iter_mut().zip(waits).for_each(|(sum, wait)| *sum += wait.get());
        }
        Self { at: Instant::now(), totals: running.service.watch.totals(), waits_ns }
    }
}

/// All viewers share one, since a sample empties the threads' tallies.
pub(super) struct Sampler {
    running: Arc<Running>,
    _viewer: Viewer,
    previous: Snapshot,
    latest: Activity,
}

impl Sampler {
    pub fn new(running: Arc<Running>) -> Self {
        running.service.watch.take_tallies();
        let (viewer, previous) = (running.service.watch.view(), Snapshot::of(&running));
        Self { running, _viewer: viewer, previous, latest: Activity::default() }
    }

    pub fn sample(&mut self) -> Activity {
        if self.previous.at.elapsed() >= SAMPLE_TIME_MIN {
            let now = Snapshot::of(&self.running);
            self.latest = self.since_previous(&now);
            self.previous = now;
        }
        self.latest.clone()
    }

    fn since_previous(&self, now: &Snapshot) -> Activity {
        let watch = &self.running.service.watch;
        let tallies = watch.take_tallies();
        let seconds = (now.at - self.previous.at).as_secs_f64();
        let mut total = Sum::default();
        let [mut exports, mut operations] = [BTreeMap::<String, Sum>::new(), BTreeMap::new()];
        for (labels, series) in &now.totals {
            let before = self.previous.totals.get(labels).copied().unwrap_or_default();
            let export =
                exports.entry(format!("{} {}", labels.export, labels.transport)).or_default();
            let operation = operations.entry(labels.operation.to_owned()).or_default();
            for sum in [&mut total, export, operation] {
                sum.add(labels, series, &before);
            }
        }
        let ranked = |sums: BTreeMap<String, Sum>| {
            busiest(sums.into_iter().map(|(name, sum)| sum.rates(name, seconds)))
        };
        let row = |name: &dyn ToString, tally: &Tally| rates(name.to_string(), *tally, seconds);
        let names = FileNames::of_open_files();
        let files = tallies.files.iter().map(|(&(slot, inode), tally)| {
            row(&names.name(watch.path(slot).as_deref(), inode), tally)
        });
        let share = |n: usize| (now.waits_ns[n] - self.previous.waits_ns[n]) as f64 / 1e9 / seconds;
        let cluster = self.running.membership.as_ref().map(|it| ClusterStatus::of(&it.view));
        Activity {
            seconds,
            load: Load::of(&self.running),
            total: total.rates("total".to_owned(), seconds),
            queue_share: share(0),
            disk_share: share(1),
            wire_share: share(2),
            exports: ranked(exports),
            operations: ranked(operations),
            clients: busiest(tallies.clients.iter().map(|(address, tally)| row(address, tally))),
            users: busiest(tallies.users.iter().map(|(uid, tally)| row(uid, tally))),
            files: busiest(files),
            members: cluster.into_iter().flat_map(|it| it.members).map(|it| it.busy).collect(),
        }
    }
}
