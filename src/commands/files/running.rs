//! What the file commands share: reporting, the progress bar, signals and the exit status.

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::bail;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{Signal, SignalKind, signal};
use wirefs_copy::{Failure, Job, Location, Options};

const REDRAW: Duration = Duration::from_millis(100);
/// How long an interrupted command may take to remove its unfinished files.
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(10);
/// Supervisors signal a process and then its group, which must count as one request.
const REPEAT_GRACE: Duration = Duration::from_secs(1);
/// How long a finished command waits to end its sessions.
const FAREWELL_LIMIT: Duration = Duration::from_secs(10);
const BAR: &str = "{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {msg}";

pub struct Running {
    pub job: Arc<Job>,
    pub bar: ProgressBar,
}

/// Wrong usage, which exits with status 2.
pub fn usage(problem: impl std::fmt::Display) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{problem}\n")).into()
}

impl Running {
    /// The bar hides itself when standard error is not a terminal.
    pub fn new(options: Options, shows_bar: bool) -> anyhow::Result<Self> {
        let bar = match shows_bar {
            true => ProgressBar::new(0).with_style(ProgressStyle::with_template(BAR)?),
            false => ProgressBar::hidden(),
        };
        let printer = bar.clone();
        let job = Job::new(options, move |failure| {
            // The reader of a pipe has had enough, as `head` has.
            if failure.kind() != ErrorKind::BrokenPipe {
                // With nowhere to say it, the exit status still does.
                let _ = printer.suspend(|| writeln!(io::stderr(), "wirefs: {failure}"));
            }
        });
        Ok(Self { job, bar })
    }

    /// Each of `locations`, with its wildcards expanded. One that fails is reported and left out.
    pub async fn expand(&self, locations: &[Location]) -> Vec<Location> {
        let mut expanded = Vec::new();
        for location in locations {
            let found = wirefs_copy::expand(location, &self.job).await;
            self.job.note(found.map(|found| expanded.extend(found)));
        }
        expanded
    }

    /// As [`expand`](Self::expand), but `None` after any failure. The sources that are left could
    /// otherwise be so few that the destination is taken for a file's new name.
    pub async fn expand_sources(&self, sources: &[Location]) -> Option<Vec<Location>> {
        Some(self.expand(sources).await).filter(|_| self.errors() == 0)
    }

    /// As [`run`](Self::run), for work that leaves nothing behind if it is dropped. It prints to
    /// standard output, whose reader may leave early.
    pub async fn run_droppable(
        &self,
        work: impl Future<Output = io::Result<()>>,
    ) -> anyhow::Result<ExitCode> {
        self.run(async {
            match self.job.unless_stopped(work).await {
                Ok(Err(error)) if error.kind() != ErrorKind::BrokenPipe => self.note_output(&error),
                _ => {}
            }
        })
        .await
    }

    pub fn note_output(&self, error: &io::Error) {
        let failure = Failure::new("standard output".as_ref(), error.kind(), &error.to_string());
        self.job.note(Err(failure));
    }

    /// Runs `work` to its end. A signal stops the job, and lets `work` clean up.
    pub async fn run(&self, work: impl Future<Output = ()>) -> anyhow::Result<ExitCode> {
        let numbers = wirefs_sys::signals::ending().into_iter();
        let signals = numbers.map(|number| signal(SignalKind::from_raw(number)));
        let mut signals = signals.collect::<io::Result<Vec<_>>>()?;
        let mut work = Box::pin(async {
            work.await;
            let _ = tokio::time::timeout(FAREWELL_LIMIT, self.job.disconnect()).await;
        });
        let is_interrupted = tokio::select! {
            biased;
            // Ctrl-C also ends the writer of a pipe, which must not pass for the end of its data.
            () = any_of(&mut signals) => true,
            () = &mut work => false,
            () = self.draw() => false,
        };
        self.bar.finish_and_clear();
        if is_interrupted {
            self.job.stop();
            let insist = async {
                let repeats = async {
                    loop {
                        any_of(&mut signals).await
                    }
                };
                let _ = tokio::time::timeout(REPEAT_GRACE, repeats).await;
                any_of(&mut signals).await;
            };
            tokio::select! {
                () = work => bail!("interrupted"),
                _ = tokio::time::timeout(CLEAN_UP_LIMIT, insist) => {
                    bail!("interrupted; unfinished files named .wirefs-* may be left")
                }
            }
        }
        Ok(if self.errors() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    pub fn errors(&self) -> u64 {
        self.job.progress.failures.load(Relaxed) + self.job.progress.shortfalls.load(Relaxed)
    }

    async fn draw(&self) {
        let (bar, progress) = (&self.bar, &self.job.progress);
        loop {
            tokio::time::sleep(REDRAW).await;
            let (bytes, files) = (progress.bytes.load(Relaxed), progress.files.load(Relaxed));
            bar.set_length(progress.found_bytes.load(Relaxed).max(bytes));
            bar.set_message(format!("files done: {files}"));
            bar.set_position(bytes);
        }
    }
}

async fn any_of(signals: &mut [Signal]) {
    futures_util::future::select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))).await;
}
