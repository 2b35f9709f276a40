//! Adds sections and command-line options up into jobs, and collects every problem on the way.

use std::path::Path;

use super::file::{self, Section, Setting};
use super::job::Job;
use super::options::{IGNORED_OPTIONS, OPTIONS};
use super::values::Value;
use crate::error::{Error, Result};

#[derive(Default)]
struct Reader {
    lenient: bool,
    warnings: Vec<String>,
    problems: Vec<String>,
    is_wrong_usage: bool,
}

/// The jobs, of which there is at least one, and the warnings.
pub(super) fn read(
    job_file: Option<&Path>,
    arguments: &[(String, Option<String>)],
    lenient: bool,
) -> Result<(Vec<Job>, Vec<String>)> {
    let setting = |(name, value): &(String, Option<String>)| Setting {
        origin: None,
        name: name.clone(),
        value: value.clone(),
        unset_variables: Vec::new(),
    };
    let (sections, arguments): (Vec<_>, Vec<_>) =
        arguments.iter().map(setting).partition(|it| it.name == "section");
    let first_job = arguments.iter().position(|setting| setting.name == "name");
    let (for_all, named) = arguments.split_at(first_job.unwrap_or(arguments.len()));

    let mut reader = Reader { lenient, ..Reader::default() };
    let mut jobs = match job_file {
        Some(path) => {
            let is_asked =
                |name: &String| sections.iter().any(|it| it.value.as_ref() == Some(name));
            let mut all = file::read(path)?;
            all.retain(|it| {
                sections.is_empty() || it.name.starts_with("global") || is_asked(&it.name)
            });
            reader.file_jobs(&all, for_all)
        }
        None => Vec::new(),
    };
    let mut global = Job::default();
    reader.apply_all(&mut global, for_all);
    for settings in named.chunk_by(|_, next| next.name != "name") {
        if settings[0].value.as_deref() == Some("global") {
            reader.apply_all(&mut global, &settings[1..]);
        } else {
            let mut job = global.clone();
            reader.apply_all(&mut job, settings);
            jobs.push(job);
        }
    }
    match job_file {
        _ if !jobs.is_empty() => {}
        Some(path) => reader.problems.push(format!("{}: no section is a job", path.display())),
        None => jobs.push(global),
    }
    match (reader.problems.join("\n"), reader.is_wrong_usage) {
        (problems, _) if problems.is_empty() => Ok((jobs, reader.warnings)),
        (problems, true) => Err(Error::Usage(problems)),
        (problems, false) => Err(Error::Invalid(problems)),
    }
}

impl Reader {
    fn file_jobs(&mut self, sections: &[Section], overrides: &[Setting]) -> Vec<Job> {
        let (mut global, mut jobs) = (Job { is_from_file: true, ..Job::default() }, Vec::new());
        for Section { origin, name, settings } in sections {
            // fio compares only the first six letters, and minds their case.
            if name.starts_with("global") {
                self.apply_all(&mut global, settings);
                continue;
            }
            if name.to_ascii_lowercase().starts_with("global") {
                self.warnings.push(format!(
                    "{origin}: [{name}] is a job, as in fio, and no other job inherits from it; \
                     for defaults write [global]"
                ));
            }
            let mut job = global.clone();
            job.load.name.clone_from(name);
            self.apply_all(&mut job, settings);
            self.apply_all(&mut job, overrides);
            jobs.push(job);
        }
        jobs
    }

    /// `kb_base` governs its whole section, wherever it stands.
    fn apply_all(&mut self, job: &mut Job, settings: &[Setting]) {
        let (first, rest): (Vec<_>, _) = settings.iter().partition(|next| next.name == "kb_base");
        first.into_iter().chain(rest).for_each(|setting| self.apply(job, setting));
    }

    fn apply(&mut self, job: &mut Job, setting: &Setting) {
        let name = setting.name.as_str();
        let mut value =
            Value { raw: setting.value.as_deref(), kb_base: job.kb_base, warnings: Vec::new() };
        let result = match OPTIONS.iter().find(|option| option.names.contains(&name)) {
            Some(option) => (option.set)(job, &mut value),
            None if self.lenient || IGNORED_OPTIONS.contains(&name) => {
                value.warnings.push("wirefs cannot honour this option, and runs without it".into());
                Ok(())
            }
            None => Err("wirefs cannot honour this option; --lenient runs without it".into()),
        };
        let text = setting.value.as_deref().unwrap_or_default();
        job.written.push((name.into(), text.trim().into()));

        let place = setting.origin.as_ref().map_or("--".into(), |origin| format!("{origin}: "));
        let subject =
            format!("{place}{name}{}{text}", if setting.value.is_some() { "=" } else { "" });
        let unset: Vec<_> =
            setting.unset_variables.iter().map(|name| format!("${{{name}}} is not set")).collect();
        match result {
            Ok(()) => {
                for warning in unset.iter().chain(&value.warnings) {
                    push_once(&mut self.warnings, format!("{subject}: {warning}"));
                }
            }
            Err(problem) => {
                let causes = [unset, vec![problem]].concat().join("; ");
                push_once(&mut self.problems, format!("{subject}: {causes}"));
                self.is_wrong_usage |= setting.origin.is_none();
            }
        }
    }
}

fn push_once(list: &mut Vec<String>, line: String) {
    if !list.contains(&line) {
        list.push(line);
    }
}
