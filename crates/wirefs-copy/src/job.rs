//! What all the tasks of one copy share: options, limits, progress, and the order to stop.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::location::{Failure, Result};

const FILES_IN_FLIGHT: usize = 64;
/// Each holds up to 1 MiB, or two when verifying.
const CHUNKS_IN_FLIGHT: usize = 32;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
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
    pub failures: AtomicU64,
}

pub struct Job {
    pub progress: Progress,
    pub(crate) options: Options,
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

    pub(crate) fn check(&self) -> Result<()> {
        if *self.stopped.borrow() { Err(stopped()) } else { Ok(()) }
    }

    /// Runs `step`, which may wait for ever, until the job is stopped.
    pub(crate) async fn unless_stopped<T>(&self, step: impl Future<Output = T>) -> Result<T> {
        let mut changes = self.stopped.subscribe();
        tokio::select! {
            outcome = step => Ok(outcome),
            _ = changes.wait_for(|&is_stopped| is_stopped) => Err(stopped()),
        }
    }

    /// Reports a failure. One that would befall every other file too stops the job, and those
    /// that follow from a stop are not reported.
    pub(crate) fn note(&self, outcome: Result<()>) {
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
