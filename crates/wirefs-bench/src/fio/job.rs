//! One job: its options as they add up, and the workload that they mean on a given target.

use std::path::{Component, Path, PathBuf};

use crate::choices::BlockSizes;
use crate::error::Result;
use crate::folder::{Folder, Kind};
use crate::verify::key_of;
use crate::workload::{Pattern, Queueing, Workload};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum IoEngine {
    Blocking,
    IoUring,
    LinuxAio,
    PosixAio,
}

#[derive(Clone, Debug)]
pub(super) struct Job {
    pub load: Workload,
    /// For reads, then for writes.
    pub block_sizes: [BlockSizes; 2],
    /// Those of `bsrange` and `bssplit`, which `bs` does not override.
    pub varied_sizes: [Option<BlockSizes>; 2],
    pub engine: Option<IoEngine>,
    /// A job file without `ioengine` means psync. The command line then means whatever keeps depth.
    pub is_from_file: bool,
    pub kb_base: u64,
    pub stonewall: bool,
    pub new_group: bool,
    pub verify_only: bool,
    pub dedupes_working_set: bool,
    pub working_set_percent: u64,
    pub dedupe_global: bool,
    pub percentiles: Option<Vec<f64>>,
    /// Every option that applies to it, as written.
    pub written: Vec<(String, String)>,
}

impl Default for Job {
    fn default() -> Self {
        let mut load = Workload::new(Pattern::Read, 4096, 0);
        load.size_bytes = None;
        Self {
            block_sizes: [(); 2].map(|()| BlockSizes::fixed(load.block_bytes)),
            load,
            varied_sizes: [None, None],
            engine: None,
            is_from_file: false,
            kb_base: 1024,
            stonewall: false,
            new_group: false,
            verify_only: false,
            dedupes_working_set: false,
            working_set_percent: 5,
            dedupe_global: false,
            percentiles: None,
            written: Vec::new(),
        }
    }
}

impl Job {
    pub fn workload(&self, is_remote: bool, warnings: &mut Vec<String>) -> Result<Workload> {
        let mut load = self.load.clone();
        let mut warn = |text: &str| warnings.push(format!("job {:?}: {text}", self.load.name));
        let [reads, writes] =
            [0, 1].map(|way| self.varied_sizes[way].as_ref().unwrap_or(&self.block_sizes[way]));
        let sizes = [
            if load.pattern.reads() { reads } else { writes },
            if load.pattern.writes() { writes } else { reads },
        ];
        load.block_bytes = sizes[0].bounds().1.max(sizes[1].bounds().1);
        load.block_sizes = Some(sizes.map(Clone::clone));
        if self.verify_only {
            load.pattern =
                if load.pattern.is_random() { Pattern::RandomRead } else { Pattern::Read };
            (load.verifies, load.may_create) = (true, false);
        }
        if load.file_bytes.is_some() {
            load.io_bytes = load.io_bytes.or(load.size_bytes);
        }
        load.keep_files |= load.create_only;
        if load.time_based && load.runtime.is_none() {
            warn("time_based has no effect without a runtime");
            load.time_based = false;
        }
        let engine = self.engine.or(self.is_from_file.then_some(IoEngine::Blocking));
        match engine.filter(|_| !is_remote) {
            None => {}
            Some(IoEngine::IoUring) => load.engine = Queueing::Ring,
            Some(IoEngine::PosixAio) => load.engine = Queueing::Threads,
            Some(IoEngine::LinuxAio) if load.direct => load.engine = Queueing::Ring,
            Some(_) if load.depth <= 1 => {}
            Some(engine) => {
                warn(if engine == IoEngine::LinuxAio {
                    "the depth is 1, as in fio, where buffered libaio blocks; add direct=1"
                } else {
                    "the depth is 1, as in fio, where psync blocks; add ioengine=io_uring"
                });
                load.depth = 1;
            }
        }
        load.validate()?;
        self.add_dedupe(&mut load).map(|()| load)
    }

    fn add_dedupe(&self, load: &mut Workload) -> Result<()> {
        let block_bytes = load.least_block_bytes();
        (load.dedupe.block_bytes, load.dedupe.compressible_percent) =
            (block_bytes, load.compressible_percent);
        if self.dedupes_working_set && load.dedupe.percent > 0 {
            let size = load.given_file_bytes(0, 0);
            let size = size.ok_or_else(|| load.invalid("dedupe_mode=working_set needs a size"))?;
            load.dedupe.working_set_blocks =
                Some(size / 100 * self.working_set_percent / block_bytes);
        }
        Ok(())
    }
}

/// Works out what depends on the jobs around each one.
pub(super) fn relate(jobs: &mut [Job]) {
    let shares = |job: &Job| job.dedupe_global && job.load.dedupe.working_set_blocks.is_some();
    let keys = jobs.iter().filter(|job| shares(job)).flat_map(|Job { load, .. }| {
        (0..load.streams).map(|stream| key_of(&load.file_name(stream.into(), 0)))
    });
    let (keys, mut group) = (keys.collect::<Vec<_>>(), 0);
    for (index, job) in jobs.iter_mut().enumerate() {
        group += u32::from((job.stonewall || job.new_group) && index > 0);
        job.load.group = group;
        if shares(job) {
            job.load.dedupe.shared_keys.clone_from(&keys);
        }
    }
}

/// Makes a workload's paths relative to the target, which a job written for another place must not
/// lead out of. `prefixes` are the ways to spell the target as an absolute path.
pub(super) fn confine(
    load: &mut Workload,
    folder: &dyn Folder,
    prefixes: &[PathBuf],
    warnings: &mut Vec<String>,
) -> Result<()> {
    let inside = |path: &Path| {
        let relative = prefixes.iter().find_map(|prefix| path.strip_prefix(prefix).ok());
        let relative = relative.unwrap_or(path);
        let parts = relative.components().filter(|part| *part != Component::CurDir);
        parts
            .map(|part| matches!(part, Component::Normal(_)).then_some(part))
            .collect::<Option<PathBuf>>()
    };
    let target = folder.full_name(Path::new(""));
    let (mut filenames, mut directories) = (Vec::new(), Vec::new());
    let has_absolute_name = load.filenames.iter().any(|name| name.is_absolute());
    for name in &load.filenames {
        let whole = if has_absolute_name { load.directories[0].join(name) } else { name.clone() };
        let Some(relative) = inside(&whole) else {
            let (name, target) = (name.display(), target.display());
            return Err(load.invalid(format!("filename={name} is outside the target, {target}")));
        };
        filenames.push(relative);
    }
    for directory in &load.directories {
        directories.push(match inside(directory) {
            _ if has_absolute_name => PathBuf::new(),
            Some(path) if folder.find(&path)?.is_some_and(|entry| entry.kind == Kind::Folder) => {
                path
            }
            _ => {
                let problem = format!(
                    "directory={} is not a folder in {}",
                    directory.display(),
                    target.display()
                );
                // A file of that name in the target is not the one that the job gave up for writing.
                for name in filenames.iter().filter(|_| load.pattern.writes()) {
                    if folder.find(name)?.is_some() {
                        return Err(load.invalid(problem));
                    }
                }
                warnings.push(format!("job {:?}: {problem}, which is used instead", load.name));
                PathBuf::new()
            }
        });
    }
    (load.filenames, load.directories) = (filenames, directories);
    Ok(())
}
