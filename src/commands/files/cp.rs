//! `wirefs cp`

use std::io::ErrorKind;
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::bail;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use wirefs_copy::{Job, Location, Options, Progress};

const REDRAW: Duration = Duration::from_millis(100);
/// How long an interrupted copy may take to remove its unfinished files.
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(10);
const BAR: &str = "{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {msg}";

#[derive(clap::Args)]
pub struct Arguments {
    /// Copy folders with everything in them
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// Read each copy back and compare it with its source, before it gets its name
    #[arg(long)]
    verify: bool,
    /// Show no progress bar
    #[arg(short, long)]
    quiet: bool,
    /// A local path, a URL, or - for standard input
    #[arg(value_name = "SOURCE", required = true, value_parser = super::location())]
    sources: Vec<Location>,
    /// A local path, a URL, or - for standard output
    #[arg(value_parser = super::location())]
    destination: Location,
}

pub async fn run(arguments: Arguments, umask: u32) -> anyhow::Result<ExitCode> {
    let Arguments { recursive, verify, quiet, sources, destination } = arguments;
    let options = Options { recursive, verify, umask };
    if let Err(problem) = wirefs_copy::check_usage(&sources, &destination, options) {
        bail!(clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{problem}\n")));
    }
    // The bar hides itself when standard error is not a terminal.
    let bar = match quiet || matches!(destination, Location::Standard) {
        true => ProgressBar::hidden(),
        false => ProgressBar::new(0).with_style(ProgressStyle::with_template(BAR)?),
    };
    copy(&sources, &destination, options, bar).await
}

pub async fn copy(
    sources: &[Location],
    destination: &Location,
    options: Options,
    bar: ProgressBar,
) -> anyhow::Result<ExitCode> {
    let printer = bar.clone();
    let job = Job::new(options, move |failure| {
        // The reader of a pipe has had enough, as `head` has.
        if failure.kind() != ErrorKind::BrokenPipe {
            printer.suspend(|| eprintln!("wirefs: {failure}"));
        }
    });
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut stop_signal =
        async || tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} };
    let mut copying = Box::pin(wirefs_copy::copy(sources, destination, &job));
    let is_interrupted = tokio::select! {
        biased;
        // Ctrl-C also ends the writer of a pipe, which must not pass for the end of its data.
        () = stop_signal() => true,
        () = &mut copying => false,
        () = draw(&bar, &job.progress) => false,
    };
    bar.finish_and_clear();
    if is_interrupted {
        job.stop();
        tokio::select! {
            () = copying => bail!("interrupted"),
            _ = tokio::time::timeout(CLEAN_UP_LIMIT, stop_signal()) => {
                bail!("interrupted; unfinished files named .wirefs-* may be left")
            }
        }
    }
    Ok(if job.progress.failures.load(Relaxed) == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn draw(bar: &ProgressBar, progress: &Progress) {
    loop {
        tokio::time::sleep(REDRAW).await;
        let (bytes, files) = (progress.bytes.load(Relaxed), progress.files.load(Relaxed));
        bar.set_length(progress.found_bytes.load(Relaxed).max(bytes));
        bar.set_message(format!("files done: {files}"));
        bar.set_position(bytes);
    }
}
