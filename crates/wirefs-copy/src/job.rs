//! What all the tasks of one command share: options, limits, progress, and the order to stop.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::Instant;

use crate::failure::{Failure, Result};
use crate::servers::{Servers, lock};

const FILES_IN_FLIGHT: usize = 64;
/// Each holds up to 1 MiB, or two when verifying.
const CHUNKS_IN_FLIGHT: usize = 32;

/// Under a limit on speed, a chunk is this share of a second's data.
const CHUNKS_PER_SECOND: u64 = 16;

/// What a copy keeps besides the contents.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Keep {
    #[default]
    ModesAndTimes,
    /// Also owners, hard links and extended attributes.
    All,
    /// As `All`, but an owner that cannot be given is no failure.
    AllButForeignOwners,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// The command moves file data, so that several connections pay.
    pub moves_data: bool,
    /// Copy what the symbolic links in a tree point to.
    pub follows_links: bool,
    pub keep: Keep,
    /// Change nothing.
    pub dry_run: bool,
    pub bytes_per_second: Option<u64>,
    pub recursive: bool,
    /// Read each copy back, and compare it, before it gets its name.
    pub verify: bool,
    /// Applies to a file made from a pipe, which has no mode to keep.
    pub umask: u32,
}

#[derive(Debug, Default)]
pub struct Progress {
    pub files: AtomicU64,
    /// Holes count too.
    pub bytes: AtomicU64,
    /// The size of the files met so far.
    pub found_bytes: AtomicU64,
    /// Without holes.
    pub sent_bytes: AtomicU64,
    /// What an earlier run had copied.
    pub resumed_bytes: AtomicU64,
    pub unchanged: AtomicU64,
    /// Files of which only attributes were changed.
    pub updated: AtomicU64,
    pub deleted: AtomicU64,
    pub failures: AtomicU64,
    /// Things that could not be kept, and cost no file its data.
    pub shortfalls: AtomicU64,
}

pub struct Job {
    pub progress: Progress,
    pub(crate) options: Options,
    pub(crate) servers: Servers,
    /// When the data that has been let through is paid for.
    paid_until: Mutex<Instant>,
    report: Box<dyn Fn(&Failure) + Send + Sync>,
    files: Arc<Semaphore>,
    chunks: Arc<Semaphore>,
    stopped: watch::Sender<bool>,
}

impl Job {
    /// `report` hears of each failure as it happens.
    pub fn new(options: Options, report: impl Fn(&Failure) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            progress: Progress::default(),
            options,
            servers: Servers::new(options.moves_data),
            paid_until: Mutex::new(Instant::now()),
            report: Box::new(report),
            files: Arc::new(Semaphore::new(FILES_IN_FLIGHT)),
            chunks: Arc::new(Semaphore::new(CHUNKS_IN_FLIGHT)),
            stopped: watch::Sender::new(false),
        })
    }

    /// Makes the copy remove its unfinished files and return.
    pub fn stop(&self) {
        self.stopped.send_replace(true);
    }

    /// Ends the sessions with its servers.
    pub async fn disconnect(&self) {
        self.servers.disconnect().await;
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.progress.failures.load(Relaxed) > 0
    }

    pub(crate) fn check(&self) -> Result<()> {
        if *self.stopped.borrow() { Err(stopped()) } else { Ok(()) }
    }

    /// Runs `step`, which may wait for ever, until the job is stopped.
    pub async fn unless_stopped<T>(&self, step: impl Future<Output = T>) -> Result<T> {
        let mut changes = self.stopped.subscribe();
        tokio::select! {
            outcome = step => Ok(outcome),
            _ = changes.wait_for(|&is_stopped| is_stopped) => Err(stopped()),
        }
    }

    /// Reports a failure. One that would befall every other file too stops the job, and those
    /// that follow from a stop are not reported.
    pub fn note(&self, outcome: Result<()>) {
        use ErrorKind::{BrokenPipe, QuotaExceeded, ReadOnlyFilesystem, StorageFull, TimedOut};
        let Err(failure) = outcome else { return };
        self.progress.failures.fetch_add(1, Relaxed);
        let was_stopped = match failure.kind() {
            TimedOut | StorageFull | QuotaExceeded | ReadOnlyFilesystem | BrokenPipe => {
                self.stopped.send_replace(true)
            }
            _ => *self.stopped.borrow(),
        };
        if !was_stopped {
            (self.report)(&failure);
        }
    }

    /// Reports something that could not be kept, though the data was.
    pub(crate) fn warn(&self, outcome: Result<()>) {
        match outcome {
            Err(failure) if failure.kind() == ErrorKind::TimedOut => self.note(Err(failure)),
            Err(failure) => {
                self.progress.shortfalls.fetch_add(1, Relaxed);
                (self.report)(&failure);
            }
            Ok(()) => {}
        }
    }

    /// The most data to read or write in one piece.
    pub(crate) fn chunk_bytes(&self) -> u64 {
        let most = wirefs_client::Buffer::MAX_LEN as u64;
        let paced = |rate: u64| (rate / CHUNKS_PER_SECOND).clamp(1, most).next_multiple_of(4096);
        self.options.bytes_per_second.map_or(most, paced)
    }

    /// Waits until `bytes` more stay within the limit on speed.
    pub(crate) async fn pace(&self, bytes: u64) -> Result<()> {
        let Some(rate) = self.options.bytes_per_second else { return Ok(()) };
        let until = {
            let mut paid_until = lock(&self.paid_until);
            // A little slack, so that time spent between chunks does not lower the rate.
            let earliest = Instant::now() - Duration::from_secs(1) / CHUNKS_PER_SECOND as u32;
            *paid_until =
                earliest.max(*paid_until) + Duration::from_secs_f64(bytes as f64 / rate as f64);
            *paid_until
        };
        self.unless_stopped(tokio::time::sleep_until(until)).await
    }

    pub(crate) async fn admit_file(&self) -> Result<OwnedSemaphorePermit> {
        self.admit(&self.files).await
    }

    pub(crate) async fn admit_chunk(&self) -> Result<OwnedSemaphorePermit> {
        self.admit(&self.chunks).await
    }

    async fn admit(&self, limit: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit> {
        let permit = limit.clone().acquire_owned().await.expect("the semaphore is never closed");
        self.check().map(|()| permit)
    }
}

fn stopped() -> Failure {
    Failure::new(Path::new(""), ErrorKind::Interrupted, "the copy was stopped")
}
