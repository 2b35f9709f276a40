//! `wirefs bench`

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressState, ProgressStyle};
use wirefs_bench::fio::{Jobs, parse_size};
use wirefs_bench::{Bench, Cancel, Error, MetadataRates, Sweep, Target};

use super::fio_options::FioOptions;

#[derive(clap::Args)]
pub struct Arguments {
    /// A folder, a file, or nfs://HOST/PATH[?version=&proto=&nconnect=]
    target: Option<PathBuf>,

    /// A fio job file; options before the first --name override it
    #[arg(value_name = "JOBFILE")]
    job_file: Option<PathBuf>,

    /// Print the results as JSON, with fio's keys
    #[arg(long)]
    json: bool,

    /// fio's way to say --json
    #[arg(long, value_parser = ["normal", "json", "json+"], hide = true)]
    output_format: Option<String>,

    /// Write the results to this file, and not to standard output
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Warn of unsupported options, instead of stopping
    #[arg(long)]
    lenient: bool,

    /// Write, read and reread files of several sizes in records of several sizes
    #[arg(long, conflicts_with_all = ["metadata", "rw", "bs", "size"])]
    sweep: bool,

    /// The file sizes of the sweep
    #[arg(long, value_name = "SIZES", requires = "sweep", default_value = "1M,16M,256M")]
    #[arg(value_delimiter = ',', value_parser = parse_size)]
    file_sizes: Vec<u64>,

    /// The record sizes of the sweep
    #[arg(long, value_name = "SIZES", requires = "sweep", default_value = "4k,64k,1M")]
    #[arg(value_delimiter = ',', value_parser = parse_size)]
    record_sizes: Vec<u64>,

    /// Create, stat and delete empty files, in order and at random
    #[arg(long, conflicts_with_all = ["job_file", "rw", "bs", "size", "iodepth", "runtime"])]
    metadata: bool,

    /// How many files each stream of --metadata makes
    #[arg(long, value_name = "N", requires = "metadata", default_value = "16384")]
    #[arg(value_parser = parse_size)]
    files: u64,

    #[command(flatten)]
    options: FioOptions,
}

/// The results as text and as JSON, and what a reader should know of them.
type Results = (String, serde_json::Value, Vec<String>);

impl Arguments {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        if let Some(path) = &self.target
            && path.extension().is_some_and(|extension| extension == "fio")
            && path.is_file()
        {
            let hint = format!("the target comes first: wirefs bench . {}", path.display());
            return Err(explain(Error::Usage(hint)));
        }
        let target = self.target.clone().map(Target::from);
        let jobs =
            Jobs::read(target.as_ref(), self.job_file.as_deref(), &self.options.0, self.lenient);
        let jobs = jobs.map_err(explain)?;
        warn(jobs.warnings());
        let cannot_write = |file: &PathBuf| format!("cannot write {}", file.display());
        // A wrong path shows before the run, and earlier results stay until there are new ones.
        if let Some(file) = &self.output {
            File::options()
                .create(true)
                .append(true)
                .open(file)
                .with_context(|| cannot_write(file))?;
        }

        let cancel = Cancel::on_signals()?;
        let mut bench = Bench::new(cancel.clone());
        let spinner = spinner(&bench)?;
        let results = self.measure(&mut bench, &jobs);
        let closed = bench.close();
        drop(spinner);
        if let (Err(_), Err(leftover)) = (&results, &closed) {
            warn(&[leftover.to_string()]);
        }
        let (text, json, cautions) = results.map_err(explain)?;
        let is_json = self.json || self.output_format.as_deref().is_some_and(|it| it != "normal");
        let text = if is_json { format!("{json:#}\n") } else { text };
        match &self.output {
            Some(file) => std::fs::write(file, text).with_context(|| cannot_write(file))?,
            None => io::stdout().write_all(text.as_bytes())?,
        }
        warn(&cautions);
        closed?;
        anyhow::ensure!(!cancel.is_cancelled(), "interrupted; the figures cover what had run");
        Ok(ExitCode::SUCCESS)
    }

    fn measure(&self, bench: &mut Bench, jobs: &Jobs) -> Result<Results, Error> {
        Ok(if self.sweep {
            let sweep = Sweep::run(bench, jobs, &self.file_sizes, &self.record_sizes)?;
            (sweep.to_string(), sweep.json(), sweep.cautions())
        } else if self.metadata {
            let rates = MetadataRates::run(bench, jobs, self.files)?;
            (rates.to_string(), rates.json(), rates.cautions())
        } else {
            let report = jobs.run(bench)?;
            (report.to_string(), report.json(), report.cautions())
        })
    }
}

fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::Usage(problem) => {
            clap::Error::raw(clap::error::ErrorKind::ValueValidation, problem + "\n").into()
        }
        error => error.into(),
    }
}

fn warn(lines: &[String]) {
    lines.iter().for_each(|line| tracing::warn!("{line}"));
}

/// Shown only on a terminal.
fn spinner(bench: &Bench) -> anyhow::Result<ProgressBar> {
    let moved = bench.progress();
    let show = move |_: &ProgressState, out: &mut dyn std::fmt::Write| {
        if let bytes @ 1.. = moved.load(Ordering::Relaxed) {
            let _ = write!(out, "{} moved", HumanBytes(bytes));
        }
    };
    let style = ProgressStyle::with_template("{spinner} {elapsed_precise} {moved}")?;
    let spinner = ProgressBar::new_spinner()
        .with_style(style.with_key("moved", show))
        .with_finish(ProgressFinish::AndClear);
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(Duration::from_millis(250));
    }
    Ok(spinner)
}
