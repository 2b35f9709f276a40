//! One job: its options as they add up, and the workload that they mean on a given target.

use std::path::{Component, Path, PathBuf};

use crate::error::Result;
use crate::folder::{Folder, Kind};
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
    pub block_bytes: [u64; 2],
    pub file_bytes: Option<u64>,
    pub engine: Option<IoEngine>,
    /// A job file without `ioengine` means psync. The command line then means whatever keeps depth.
    pub is_from_file: bool,
    pub kb_base: u64,
    pub stonewall: bool,
    pub new_group: bool,
    pub group_reporting: bool,
    pub percentiles: Option<Vec<f64>>,
    /// Every option that applies to it, as written.
    pub written: Vec<(String, String)>,
}

impl Default for Job {
    fn default() -> Self {
        let mut load = Workload::new(Pattern::Read, 4096, 0);
        load.size_bytes = None;
        Self {
            block_bytes: [load.block_bytes; 2],
            load,
            file_bytes: None,
            engine: None,
            is_from_file: false,
            kb_base: 1024,
            stonewall: false,
            new_group: false,
            group_reporting: false,
            percentiles: None,
            written: Vec::new(),
        }
    }
}

impl Job {
    pub fn workload(&self, is_remote: bool, warnings: &mut Vec<String>) -> Result<Workload> {
        let mut load = self.load.clone();
        let mut warn = |text: &str| warnings.push(format!("job {:?}: {text}", self.load.name));
        let [read_bytes, write_bytes] = self.block_bytes;
        if load.pattern.reads() && load.pattern.writes() && read_bytes != write_bytes {
            return Err(load.invalid("a mix with two block sizes is not supported"));
        }
        load.block_bytes = if load.pattern.reads() { read_bytes } else { write_bytes };
        load.size_bytes = load.size_bytes.into_iter().chain(self.file_bytes).min();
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
        load.validate().map(|()| load)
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
    if let Some(name) = &load.filename {
        let Some(relative) = inside(name) else {
            let (name, target) = (name.display(), target.display());
            return Err(load.invalid(format!("filename={name} is outside the target, {target}")));
        };
        if name.is_absolute() {
            load.directory.clear();
        }
        load.filename = Some(relative);
    }
    load.directory = match inside(&load.directory) {
        Some(path) if folder.find(&path)?.is_some_and(|entry| entry.kind == Kind::Folder) => path,
        _ => {
            let (job, directory, target) = (&load.name, load.directory.display(), target.display());
            let problem = format!("directory={directory} is not a folder in {target}");
            // A file of that name in the target is not the one that the job gave up for writing.
            if let Some(name) = load.filename.as_ref().filter(|_| load.pattern.writes())
                && folder.find(name)?.is_some()
            {
                return Err(load.invalid(problem));
            }
            warnings.push(format!("job {job:?}: {problem}, which is used instead"));
            PathBuf::new()
        }
    };
    Ok(())
}
