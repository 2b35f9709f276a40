//! Jobs in fio's language, from a job file or the command line, and their report.

mod compound;
mod endings;
mod file;
mod job;
mod options;
mod reader;
mod report;
mod values;

use std::path::{self, Path, PathBuf};

pub use options::{IGNORED_OPTIONS, OPTIONS, OptionSpec};
pub use report::Report;

use self::job::Job;
use self::report::Entry;
use crate::error::{Error, Result};
use crate::folder::{self, Purpose};
use crate::outcome::Outcome;
use crate::workload::Reach;
use crate::{Bench, Target, Workload};

/// Jobs that have been read and checked, and placed on a target.
pub struct Jobs {
    target: Target,
    jobs: Vec<Job>,
    warnings: Vec<String>,
}

impl Jobs {
    /// Reads a job file, command-line options as (name, value) in their order, or both.
    ///
    /// With no `target`, paths mean what they do to fio. With one, no job leads out of it.
    /// `lenient` turns the error for an unsupported option into a warning.
    pub fn read(
        target: Option<&Target>,
        job_file: Option<&Path>,
        arguments: &[(String, Option<String>)],
        lenient: bool,
    ) -> Result<Self> {
        let (mut jobs, mut warnings) = reader::read(job_file, arguments, lenient)?;
        let is_remote = matches!(target, Some(Target::Remote(_)));
        for job in &mut jobs {
            job.load = job
                .workload(is_remote, &mut warnings)
                .map_err(|error| match error {
                    Error::Invalid(problem) if job_file.is_none() => Error::Usage(problem),
                    error => error,
                })
                .map_err(|error| with_warnings(error, &warnings))?;
        }
        job::relate(&mut jobs);
        for (index, job) in jobs.iter().enumerate() {
            let is_earlier = |name: &&String| jobs[..index].iter().any(|it| it.load.name == **name);
            if let Some(name) = job.load.waits_for.as_ref().filter(|name| !is_earlier(name)) {
                return Err(job.load.invalid(format!("wait_for={name} names no earlier job")));
            }
        }
        let has_path =
            |job: &Job| !job.load.filenames.is_empty() || job.load.directories != [Path::new("")];
        let is_named = arguments.iter().any(|(name, _)| name == "name");
        match target {
            Some(target) if jobs.iter().any(has_path) => confine(&mut jobs, target, &mut warnings)?,
            None if !is_named && !jobs.iter().all(has_path) => {
                return Err(Error::Usage(
                    "name a target: a folder, a file or an nfs:// URL".into(),
                ));
            }
            _ => {}
        }
        let target = target.cloned().unwrap_or_else(|| Target::Local(".".into()));
        Ok(Self { target, jobs, warnings })
    }

    /// Where a job will not do what it seems to say.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Runs the jobs. If the bench is cancelled under load, the report covers what had run.
    pub fn run(&self, bench: &mut Bench) -> Result<Report> {
        let mut report = Report::new(self.warnings.clone());
        for phase in self.jobs.chunk_by(|_, next| !next.stonewall) {
            let loads: Vec<_> = phase.iter().map(|job| job.load.clone()).collect();
            let outcomes = match bench.run_together(&self.target, &loads) {
                Err(Error::Cancelled) if !report.entries.is_empty() => break,
                result => result?,
            };
            for (job, streams) in phase.iter().zip(outcomes) {
                streams.into_iter().for_each(|outcome| add(&mut report, job, outcome));
            }
            if loads.iter().any(|load| load.stops_others && load.stop_reach == Reach::All) {
                break;
            }
        }
        report.interrupted = bench.check_cancelled().is_err();
        Ok(report)
    }

    /// The only job's workload, as the pattern for a sweep or a metadata run.
    pub(crate) fn template(&self) -> Result<(&Target, &Workload)> {
        match &self.jobs[..] {
            [job] => Ok((&self.target, &job.load)),
            _ => Err(Error::Usage("a sweep or a metadata run takes one job".into())),
        }
    }
}

/// A size as fio reads it, such as `64k`. What fio would misread is refused.
pub fn parse_size(text: &str) -> std::result::Result<u64, String> {
    let mut value = values::Value { raw: Some(text), kb_base: 1024, warnings: Vec::new() };
    let bytes = value.size()?;
    value.warnings.pop().map_or(Ok(bytes), Err)
}

/// A trap that was warned of is often the cause of the error.
fn with_warnings(mut error: Error, warnings: &[String]) -> Error {
    if let Error::Invalid(text) | Error::Usage(text) = &mut error {
        text.extend(warnings.iter().flat_map(|warning| ["\n", warning]));
    }
    error
}

fn confine(jobs: &mut [Job], target: &Target, warnings: &mut Vec<String>) -> Result<()> {
    let (folder, target_file) = folder::open(target, Purpose::Housekeeping)?;
    let prefixes: Vec<PathBuf> = match target {
        Target::Local(path) => {
            path::absolute(path).into_iter().chain([folder.full_name(Path::new(""))]).collect()
        }
        Target::Remote(_) => Vec::new(),
    };
    if target_file.is_some() {
        return Err(Error::Usage(format!(
            "{target} is a file, so a job cannot have filename= or directory=; name its folder"
        )));
    }
    jobs.iter_mut().try_for_each(|job| job::confine(&mut job.load, &*folder, &prefixes, warnings))
}

fn add(report: &mut Report, job: &Job, mut outcome: Outcome) {
    let mut streams = 1;
    let merges =
        |last: &mut Entry| job.load.group_reporting && last.job.load.group == job.load.group;
    let mut job = job.clone();
    if let Some(last) = report.entries.pop_if(merges) {
        (outcome, streams, job) =
            (Outcome::sum([last.outcome, outcome]), last.streams + 1, last.job);
    }
    report.entries.push(Entry { job, streams, outcome });
}
