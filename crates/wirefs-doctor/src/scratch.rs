//! The files that the doctor and the agent load, and how one sample of a load is taken.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use wirefs_bench::{Bench, Cache, Pattern, Target, Workload};

use crate::report::{Direction, Shape, Work};
use crate::units::MIB;
use crate::{Error, Result};

/// Every scratch file's name starts so.
pub const PREFIX: &str = ".wirefs-doctor-";
/// Files are a multiple of this, so that several streams can share the size in whole blocks.
const STEP_BYTES: u64 = 4 * MIB;
pub const LEAST_BYTES: u64 = 2 * STEP_BYTES;
/// The four files of a run together take at most a quarter of the free space.
const FREE_SPACE_PARTS: u64 = 16;
/// How long a pass that ought to be whole may overrun.
const PASS_GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub bytes_per_second: f64,
    pub cached: bool,
}

impl From<f64> for Sample {
    fn from(bytes_per_second: f64) -> Self {
        Self { bytes_per_second, cached: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub direction: Direction,
    pub shape: Shape,
    pub direct: bool,
    pub random: bool,
}

impl Load {
    pub fn direct(direction: Direction, shape: Shape) -> Self {
        Self { direction, shape, direct: true, random: false }
    }
}

/// A file for loads of one stream, and files of the same total size for loads of several.
#[derive(Clone)]
pub struct Files {
    pub target: Target,
    name: String,
    /// A file of the user's, where none can be written. It serves loads of one stream that read.
    pub existing: Option<PathBuf>,
    pub bytes: u64,
}

impl Files {
    pub fn new(target: Target, bytes: u64) -> Self {
        Self { target, name: unique_name(), existing: None, bytes }
    }

    /// Files that take about `slice` to write and sync, so that no sample takes much longer.
    pub fn sized(
        bench: &mut Bench,
        target: Target,
        most_bytes: u64,
        slice: Duration,
    ) -> Result<Self> {
        let most_bytes = match &target {
            Target::Local(folder) => most_bytes.min(room(folder)?),
            Target::Remote(_) => most_bytes,
        };
        let depth = if matches!(target, Target::Remote(_)) { 4 } else { 1 };
        let shape = Shape { block_bytes: MIB, streams: 1, depth };
        let load = Load { direct: false, ..Load::direct(Direction::Write, shape) };
        let mut files = Self::new(target, STEP_BYTES);
        loop {
            let outcome = bench.run(&files.target, &files.workload(load))?;
            let fitting = (outcome.bytes_per_second() * slice.as_secs_f64()) as u64;
            let next = fitting.min(files.bytes * 8).min(most_bytes) / STEP_BYTES * STEP_BYTES;
            let is_growing = next >= files.bytes * 2;
            files.bytes = next.max(files.bytes).max(LEAST_BYTES);
            if !is_growing {
                return Ok(files);
            }
        }
    }

    /// The same files, reached in another way.
    pub fn through(&self, target: Target) -> Self {
        Self { target, ..self.clone() }
    }

    /// The names of the files that a load of `streams` uses.
    pub fn names(&self, streams: u32) -> Vec<PathBuf> {
        let name = |stream| {
            self.existing
                .clone()
                .unwrap_or_else(|| format!("{}-{streams}.{stream}.0", self.name).into())
        };
        (0..streams).map(name).collect()
    }

    /// One pass over the files. Writes end with a sync, inside the measured time.
    pub fn workload(&self, load: Load) -> Workload {
        let Shape { block_bytes, streams, depth } = load.shape;
        let pattern = match (load.direction, load.random) {
            (Direction::Read, false) => Pattern::Read,
            (Direction::Read, true) => Pattern::RandomRead,
            (Direction::Write, false) => Pattern::Write,
            (Direction::Write, true) => Pattern::RandomWrite,
        };
        let bytes = self.bytes / u64::from(streams);
        let mut workload = Workload::new(pattern, block_bytes.min(bytes), bytes);
        workload.name = format!("{}-{streams}", self.name);
        (workload.streams, workload.depth, workload.direct) = (streams, depth, load.direct);
        workload.filenames.extend(self.existing.clone());
        workload.end_fsync = load.direction == Direction::Write;
        workload
    }

    /// Makes sure that the files of `streams` exist and are whole.
    pub fn fill(&self, bench: &mut Bench, streams: u32) -> Result<()> {
        let shape = Shape { block_bytes: 4096, streams, depth: 1 };
        let mut touch =
            self.workload(Load { direct: false, ..Load::direct(Direction::Read, shape) });
        touch.runtime = Some(Duration::from_millis(1));
        bench.run(&self.target, &touch)?;
        Ok(())
    }

    /// Reads the whole file of one stream, which brings it into the server's cache.
    pub fn warm(&self, bench: &mut Bench) -> Result<()> {
        let shape = Shape { block_bytes: MIB, streams: 1, depth: 8 };
        bench.run(&self.target, &self.workload(Load::direct(Direction::Read, shape)))?;
        Ok(())
    }

    /// Operations a second of `work` within the file of one stream, for about `slice`.
    pub fn pace(&self, bench: &mut Bench, work: Work, slice: Duration) -> Result<f64> {
        self.fill(bench, 1)?;
        let depth = if matches!(work, Work::RandomReads | Work::RandomWrites) { 16 } else { 1 };
        let shape = Shape { block_bytes: 4096, streams: 1, depth };
        let direction = Direction::BOTH[usize::from(work.writes())];
        let mut workload = self.workload(Load { direction, shape, direct: true, random: true });
        (workload.runtime, workload.time_based) = (Some(slice), work != Work::RandomReads);
        match work {
            Work::SingleReads => workload.size_bytes = Some(shape.block_bytes),
            Work::SyncedWrites => {
                workload.direct = false;
                workload.sync_each_write();
            }
            _ => {}
        }
        Ok(bench.run(&self.target, &workload)?.operations_per_second())
    }

    /// Runs `load` for about `slice`, with `evict` before each pass if it is given.
    ///
    /// Only direct reads that may find a warm server go round the file. Any other load would then
    /// measure a cache, so it makes whole passes, each flushed or from an empty cache.
    pub fn sample(
        &self,
        bench: &mut Bench,
        load: Load,
        slice: Duration,
        evict: Option<&dyn Fn() -> Result<()>>,
    ) -> Result<Sample> {
        let mut workload = self.workload(load);
        workload.time_based = load.direct && load.direction == Direction::Read && evict.is_none();
        // What the kernel has read ahead of a pass that is cut short would not be counted.
        let reads_ahead = !load.direct && load.direction == Direction::Read;
        workload.runtime = Some(if reads_ahead { slice * 2 + PASS_GRACE } else { slice });
        let (start, mut bytes, mut seconds) = (Instant::now(), 0.0, 0.0);
        loop {
            evict.map_or(Ok(()), |evict| evict())?;
            let outcome = bench.run(&self.target, &workload)?;
            bytes += outcome.bytes() as f64;
            seconds += outcome.elapsed.as_secs_f64();
            if start.elapsed() >= slice.mul_f64(0.7) {
                let cached = match outcome.cache {
                    Cache::Bypassed | Cache::Memory => false,
                    Cache::ServerMayCache => evict.is_none(),
                    Cache::Hit(_) | Cache::Unsynced | Cache::Unknown => true,
                };
                return Ok(Sample { bytes_per_second: bytes / seconds, cached });
            }
        }
    }
}

pub fn unique_name() -> String {
    format!("{PREFIX}{:08x}", RandomState::new().hash_one(()) as u32)
}

/// How large a scratch file in `folder` may be.
fn room(folder: &Path) -> Result<u64> {
    let space = rustix::fs::statvfs(folder)
        .map_err(|error| Error::io(format!("look at {}", folder.display()))(error.into()))?;
    let free_bytes = space.f_bavail.saturating_mul(space.f_frsize);
    match free_bytes / FREE_SPACE_PARTS {
        // Some FUSE file systems report no size at all.
        _ if space.f_blocks == 0 => Ok(u64::MAX),
        room @ LEAST_BYTES.. => Ok(room),
        _ => Err(Error::Failed(format!(
            "{} has {} MiB free, and the doctor writes only where there are {}",
            folder.display(),
            free_bytes / MIB,
            LEAST_BYTES * FREE_SPACE_PARTS / MIB
        ))),
    }
}
