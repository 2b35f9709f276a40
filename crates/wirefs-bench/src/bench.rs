//! Runs workloads: finds or fills their files, runs their streams, and clears up.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crate::cache::memory_bytes;
use crate::cancel::Cancel;
use crate::error::{Error, Result};
use crate::folder::{self, Assignment, Purpose, Task};
use crate::outcome::Outcome;
use crate::phase;
use crate::scratch::{Scratch, Site};
use crate::stream::{Control, Finished};
use crate::target::Target;
use crate::workload::{Durability, Pattern, Workload};

const LAYOUT_BLOCK_BYTES: u64 = 1 << 20;
/// Enough to fill a link. Local files are filled through the page cache, which needs no depth.
const REMOTE_LAYOUT_DEPTH: u32 = 16;
/// A layout that is short of time syncs this often, or its last sync could take minutes.
const TIMED_LAYOUT_SYNC_BLOCKS: u64 = 8;

/// Runs workloads, and owns the files that they make.
///
/// A file that one run wrote is read by the next of the same name. A missing file is filled before
/// it is read, outside the measured time. Closing or dropping this removes the files that it
/// created, and no others.
///
/// Its methods block, and must not be called from asynchronous code.
pub struct Bench {
    cancel: Cancel,
    scratch: Scratch,
    moved_bytes: Arc<AtomicU64>,
}

impl Bench {
    /// A bench whose runs stop when `cancel` is set.
    pub fn new(cancel: Cancel) -> Self {
        Self { cancel, scratch: Scratch::default(), moved_bytes: Arc::default() }
    }

    /// Runs one workload, and sums its streams.
    pub fn run(&mut self, target: &Target, workload: &Workload) -> Result<Outcome> {
        let outcomes = self.run_together(target, std::slice::from_ref(workload))?;
        self.check_cancelled()?;
        Ok(Outcome::sum(outcomes.into_iter().flatten()))
    }

    /// Removes the files that the runs made.
    pub fn close(mut self) -> Result<()> {
        self.remove_files()
    }

    /// A count of the bytes moved so far, filling included, for another thread to watch.
    pub fn progress(&self) -> Arc<AtomicU64> {
        self.moved_bytes.clone()
    }

    pub(crate) fn remove_files(&mut self) -> Result<()> {
        self.scratch.remove_all()
    }

    pub(crate) fn check_cancelled(&self) -> Result<()> {
        if self.cancel.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
    }

    pub(crate) fn control(&self) -> Control {
        let (cancel, moved_bytes) = (self.cancel.clone(), self.moved_bytes.clone());
        Control { cancel, moved_bytes, ..Control::default() }
    }

    /// The outcome of each stream of each workload. If cancelled under load, that is so far.
    pub(crate) fn run_together(
        &mut self,
        target: &Target,
        workloads: &[Workload],
    ) -> Result<Vec<Vec<Outcome>>> {
        self.check_cancelled()?;
        workloads.iter().try_for_each(Workload::validate)?;
        check_memory(workloads)?;
        if workloads.iter().any(|workload| workload.file_count() > 1) {
            allow_many_open_files();
        }
        let (folder, target_file) = folder::open(target, Purpose::Housekeeping)?;
        let site = Site { target, folder: &*folder };
        let mut streams = Vec::new();
        for workload in workloads {
            for stream in 0..u64::from(workload.streams) {
                let mut warnings = Vec::new();
                let file = |file| {
                    self.assign(
                        &site,
                        target_file.as_deref(),
                        workload,
                        (stream, file),
                        &mut warnings,
                    )
                };
                let files = (0..workload.file_count()).map(file).collect::<Result<Vec<_>>>()?;
                streams.push((workload, stream, files, warnings));
            }
        }
        let tasks: Vec<_> = streams
            .iter()
            .map(|(workload, stream, files, _)| Task {
                workload,
                files,
                stream: *stream,
                reads_back: None,
            })
            .collect();
        let outcomes = self.run_tasks(&site, &tasks)?;
        let mut outcomes =
            outcomes.into_iter().zip(streams).map(|(mut outcome, (.., warnings))| {
                outcome.warnings.extend(warnings);
                outcome
            });
        let of_workload =
            |workload: &Workload| outcomes.by_ref().take(workload.streams as usize).collect();
        Ok(workloads.iter().map(of_workload).collect())
    }

    fn run_tasks(&mut self, site: &Site, tasks: &[Task]) -> Result<Vec<Outcome>> {
        let result = phase::run(site.target, tasks, &self.control());
        let result = result.and_then(|finished| self.read_back(site, tasks, finished));
        let finished = tasks.iter().zip(result.iter().flatten());
        let mut writes: Vec<_> = finished
            .flat_map(|(task, finished)| task.files.iter().zip(&finished.written))
            .collect();
        writes.sort_by_key(|(_, written)| written.start);
        for (file, written) in writes {
            self.scratch.wrote(site.folder, &file.name, written);
        }
        let writers = tasks.iter().filter(|task| task.workload.pattern.writes());
        let trimmed = writers
            .flat_map(|task| task.files)
            .try_for_each(|file| self.scratch.trim(site.folder, &file.name));
        let outcomes = result?.into_iter().map(|finished| finished.outcome).collect();
        trimmed.map(|()| outcomes)
    }

    /// Checks what the tasks that verify have written, outside the measured time.
    fn read_back(
        &self,
        site: &Site,
        tasks: &[Task],
        mut finished: Vec<Finished>,
    ) -> Result<Vec<Finished>> {
        let is_due = |load: &Workload| load.verifies && load.reads_back && load.pattern.writes();
        let writers: Vec<_> =
            tasks.iter().zip(&mut finished).filter(|(task, _)| is_due(task.workload)).collect();
        let readers: Vec<_> = writers
            .iter()
            .map(|(task, done)| (task.workload.reader(), done.writes.clone()))
            .collect();
        let checks: Vec<_> = (writers.iter().zip(&readers))
            .map(|((task, _), (workload, writes))| Task {
                workload,
                reads_back: Some((task.workload, writes)),
                ..**task
            })
            .collect();
        for ((_, done), check) in
            writers.into_iter().zip(phase::run(site.target, &checks, &self.control())?)
        {
            done.outcome.verified_bytes = check.outcome.read.bytes;
            done.outcome.add_errors(check.outcome.errors);
        }
        Ok(finished)
    }

    /// Finds or makes a stream's file, and fills whatever part of it the stream will read.
    fn assign(
        &mut self,
        site: &Site,
        target_file: Option<&Path>,
        workload: &Workload,
        (stream, file): (u64, u64),
        warnings: &mut Vec<String>,
    ) -> Result<Assignment> {
        let start = workload.offset_bytes + workload.offset_step_bytes * stream;
        let (name, size) =
            (workload.file_name(stream, file), workload.given_file_bytes(stream, file));
        let chosen = match target_file {
            Some(_) if !workload.filenames.is_empty() || workload.files > 1 => {
                return Err(workload
                    .invalid("the target is a file, so filename= and nrfiles= cannot be used"));
            }
            Some(name) => self.scratch.named(site, name, workload)?,
            None if !workload.may_create && site.folder.find(&name)?.is_none() => {
                let name = site.folder.full_name(&name);
                return Err(workload.invalid(format!(
                    "{} is missing, and allow_file_create is 0",
                    name.display()
                )));
            }
            None if workload.filenames.is_empty()
                && (workload.may_create || workload.pattern.writes()) =>
            {
                self.scratch.unnamed(
                    site,
                    &name,
                    workload,
                    start + size.unwrap_or(workload.block_bytes),
                )?
            }
            None => self.scratch.named(site, &name, workload)?,
        };
        let size = size.unwrap_or_else(|| workload.found_file_bytes(&chosen, start));
        workload.validate_size(size)?;
        let region = start..start + size;
        let mut file = Assignment { name: chosen.name, region, is_scratch: chosen.is_scratch };
        if chosen.bytes >= file.region.end
            || !(workload.pattern.reads() || workload.overwrite || workload.create_only)
        {
            return Ok(file);
        }
        if !file.is_scratch && !workload.pattern.writes() {
            let (name, bytes) = (site.folder.full_name(&file.name), chosen.bytes);
            let (name, end) = (name.display(), file.region.end);
            return Err(
                workload.invalid(format!("{name} holds {bytes} bytes, but {end} are needed"))
            );
        }
        let filled = self.lay_out(site, workload, &file, chosen.bytes)?;
        if filled < file.region.end {
            file.region.end = filled.max(start);
            workload.validate_size(file.region.end - start)?;
            if !workload.fills_device {
                warnings.push(format!("there was time to fill only {filled} bytes of the file"));
            }
        }
        Ok(file)
    }

    /// Writes data from `present_bytes` toward the end of the region, and returns how far it got.
    fn lay_out(
        &mut self,
        site: &Site,
        workload: &Workload,
        file: &Assignment,
        present_bytes: u64,
    ) -> Result<u64> {
        let (mut filled, end) = (present_bytes, file.region.end);
        // Whole blocks first, then one shorter block for the rest.
        while filled < end {
            let block = LAYOUT_BLOCK_BYTES.min(end - filled);
            let size = (end - filled) / block * block;
            let mut fill = Workload::new(Pattern::Write, block, size);
            (fill.end_fsync, fill.invalidate) = (true, false);
            (fill.zero_data, fill.preallocate) = (workload.zero_data, workload.preallocate);
            (fill.verifies, fill.reads_back) = (workload.verifies, false);
            fill.verify_pattern.clone_from(&workload.verify_pattern);
            fill.compressible_percent = workload.compressible_percent;
            (fill.dedupe, fill.fills_device) = (workload.dedupe.clone(), workload.fills_device);
            // At depth, a disk that fills up would leave holes.
            if matches!(site.target, Target::Remote(_)) && !fill.fills_device {
                fill.depth = REMOTE_LAYOUT_DEPTH;
            }
            if let Some(time) = workload.layout_time {
                fill.runtime = Some(time);
                fill.sync_every = Some((TIMED_LAYOUT_SYNC_BLOCKS, Durability::Data));
            }
            let part = [Assignment { region: filled..filled + size, ..file.clone() }];
            let outcomes = self.run_tasks(
                site,
                &[Task { workload: &fill, files: &part, stream: 0, reads_back: None }],
            )?;
            self.check_cancelled()?;
            filled += outcomes[0].write.bytes;
            if filled < part[0].region.end {
                break;
            }
        }
        Ok(filled)
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        // Callers who want to hear of a failure use `close`.
        let _ = self.scratch.remove_all();
    }
}

/// A limit that stays too low shows when a file is opened.
fn allow_many_open_files() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

fn check_memory(workloads: &[Workload]) -> Result<()> {
    let buffers = |workload: &Workload| {
        workload.block_bytes * u64::from(workload.depth) * u64::from(workload.streams)
    };
    match workloads.iter().map(buffers).fold(0, u64::saturating_add) {
        bytes if bytes > memory_bytes() / 2 => Err(Error::Invalid(format!(
            "bs, iodepth and numjobs ask for {} MiB of buffers, over half of this host's memory",
            bytes >> 20
        ))),
        _ => Ok(()),
    }
}
