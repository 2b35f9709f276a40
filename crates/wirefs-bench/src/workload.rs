//! The description of a load.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use crate::choices::{BlockSizes, Distribution, FileOrder};
use crate::depth::LatencyTarget;
use crate::error::{Error, Result};
use crate::flow::Membership;
use crate::steady::SteadyState;
use crate::tolerance::Tolerance;
use crate::verify::Dedupe;

const MAX_DEPTH: u32 = 4096;
const MAX_STREAMS: u32 = 4096;
/// In one stream, which keeps them all open.
const MAX_FILES: u32 = 1 << 19;
const MAX_BLOCK_BYTES: u64 = 1 << 30;
/// File offsets are signed in the kernel.
const MAX_FILE_BYTES: u64 = i64::MAX as u64;
const MAX_TIME: Duration = Duration::from_secs(10 * 365 * 86_400);

/// The direction and order of a workload's operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Sequential reads.
    Read,
    /// Sequential writes.
    Write,
    /// Sequential reads and writes, mixed.
    ReadWrite,
    /// Reads of every block once, in random order.
    RandomRead,
    /// Writes of every block once, in random order.
    RandomWrite,
    /// Random reads and writes, mixed.
    RandomReadWrite,
}

impl Pattern {
    pub(crate) fn reads(self) -> bool {
        !matches!(self, Self::Write | Self::RandomWrite)
    }

    pub(crate) fn writes(self) -> bool {
        !matches!(self, Self::Read | Self::RandomRead)
    }

    pub(crate) fn is_random(self) -> bool {
        matches!(self, Self::RandomRead | Self::RandomWrite | Self::RandomReadWrite)
    }

    /// fio's word for it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::ReadWrite => "rw",
            Self::RandomRead => "randread",
            Self::RandomWrite => "randwrite",
            Self::RandomReadWrite => "randrw",
        }
    }
}

/// How much of a file a sync makes durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Durability {
    Data,
    DataAndMetadata,
}

/// How a local file is kept at depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queueing {
    /// Plain calls at depth 1, and io_uring beyond.
    ByDepth,
    Ring,
    Threads,
}

/// The streams that are stopped when one ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    Group,
    Running,
    /// Those that are still to start too.
    All,
}

/// One load: some identical streams, each on a thread of its own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Workload {
    /// Stream N uses the file `<name>.<N>.0` in the target folder.
    pub name: String,
    /// Files in the target folder for all streams to share. Writes overwrite those that exist.
    pub filenames: Vec<PathBuf>,
    /// The direction and order of the operations.
    pub pattern: Pattern,
    /// The size of each operation, or of the largest.
    pub block_bytes: u64,
    /// Operations in flight in each stream.
    pub depth: u32,
    /// How many streams run at once.
    pub streams: u32,
    /// Whether to go past this host's page cache. An `nfs://` target always does.
    pub direct: bool,
    /// Whether to drop the file from this host's page cache first.
    pub invalidate: bool,
    /// The bytes that each stream covers, over all its files; `None` is all of those that exist.
    pub size_bytes: Option<u64>,
    /// The longest that the measured part lasts.
    pub runtime: Option<Duration>,
    /// Whether to go round the file until `runtime` ends.
    pub time_based: bool,
    /// Unmeasured load before the measured part.
    pub ramp: Duration,
    /// Whether the measured time includes a final sync.
    pub end_fsync: bool,
    /// Stop filling a file for reading after this long, and read only what was written.
    pub layout_time: Option<Duration>,

    /// At least one. Streams take them in turn.
    pub(crate) directories: Vec<PathBuf>,
    /// For each stream, unless `filenames` are given.
    pub(crate) files: u32,
    pub(crate) name_format: String,
    pub(crate) file_bytes: Option<RangeInclusive<u64>>,
    /// Of an existing file, in place of `size_bytes`.
    pub(crate) size_percent: u64,
    pub(crate) may_create: bool,
    pub(crate) create_only: bool,
    pub(crate) file_order: FileOrder,
    /// Operations on one file before the next has its turn.
    pub(crate) file_turn: u64,
    /// For reads, then for writes, unless all are `block_bytes`.
    pub(crate) block_sizes: Option<[BlockSizes; 2]>,
    pub(crate) align_bytes: [Option<u64>; 2],
    /// Added to the offset after each sequential operation.
    pub(crate) skip_bytes: i64,
    /// Operations in a row from each random offset.
    pub(crate) run_length: u64,
    pub(crate) random_percent: u64,
    pub(crate) distribution: Distribution,
    pub(crate) think_time: Duration,
    pub(crate) think_blocks: u64,
    pub(crate) is_poisson: bool,
    pub(crate) least_bytes_per_second: [Option<u64>; 2],
    /// The name of the workload that must end first.
    pub(crate) waits_for: Option<String>,
    pub(crate) verifies: bool,
    pub(crate) reads_back: bool,
    pub(crate) verify_pattern: Vec<u8>,
    pub(crate) compressible_percent: u64,
    pub(crate) offset_bytes: u64,
    pub(crate) offset_step_bytes: u64,
    pub(crate) io_bytes: Option<u64>,
    pub(crate) most_operations: Option<u64>,
    pub(crate) loops: u64,
    pub(crate) read_percent: u64,
    pub(crate) start_delay: Duration,
    /// For reads, then for writes.
    pub(crate) bytes_per_second: [Option<u64>; 2],
    pub(crate) operations_per_second: [Option<u64>; 2],
    pub(crate) sync_every: Option<(u64, Durability)>,
    pub(crate) synchronous: Option<Durability>,
    pub(crate) engine: Queueing,
    pub(crate) preallocate: bool,
    pub(crate) advise: bool,
    /// Whether writes go to blocks that already hold data.
    pub(crate) overwrite: bool,
    pub(crate) repeat_blocks: bool,
    pub(crate) seed: u64,
    pub(crate) zero_data: bool,
    pub(crate) dedupe: Dedupe,
    /// Its number among fio's groups.
    pub(crate) group: u32,
    pub(crate) group_reporting: bool,
    pub(crate) stops_others: bool,
    pub(crate) stop_reach: Reach,
    pub(crate) flow: Membership,
    pub(crate) steady_state: SteadyState,
    pub(crate) latency_target: LatencyTarget,
    pub(crate) most_latency: Option<Duration>,
    pub(crate) tolerance: Tolerance,
    /// It ends when the file system is full, which is no failure.
    pub(crate) fills_device: bool,
    pub(crate) keep_files: bool,
}

impl Workload {
    /// One buffered stream of depth 1 that passes once over `size_bytes`.
    pub fn new(pattern: Pattern, block_bytes: u64, size_bytes: u64) -> Self {
        Self {
            name: "wirefs-bench".into(),
            filenames: Vec::new(),
            pattern,
            block_bytes,
            depth: 1,
            streams: 1,
            direct: false,
            invalidate: true,
            size_bytes: Some(size_bytes),
            runtime: None,
            time_based: false,
            ramp: Duration::ZERO,
            end_fsync: false,
            layout_time: None,
            directories: vec![PathBuf::new()],
            files: 1,
            name_format: "$jobname.$jobnum.$filenum".into(),
            file_bytes: None,
            size_percent: 100,
            may_create: true,
            create_only: false,
            file_order: FileOrder::RoundRobin,
            file_turn: 1,
            block_sizes: None,
            align_bytes: [None; 2],
            skip_bytes: 0,
            run_length: 1,
            random_percent: 100,
            distribution: Distribution::Uniform,
            think_time: Duration::ZERO,
            think_blocks: 1,
            is_poisson: false,
            least_bytes_per_second: [None; 2],
            waits_for: None,
            verifies: false,
            reads_back: true,
            verify_pattern: Vec::new(),
            compressible_percent: 0,
            offset_bytes: 0,
            offset_step_bytes: 0,
            io_bytes: None,
            most_operations: None,
            loops: 1,
            read_percent: 50,
            start_delay: Duration::ZERO,
            bytes_per_second: [None; 2],
            operations_per_second: [None; 2],
            sync_every: None,
            synchronous: None,
            engine: Queueing::ByDepth,
            preallocate: true,
            advise: true,
            overwrite: false,
            repeat_blocks: false,
            seed: 0,
            zero_data: false,
            dedupe: Dedupe::default(),
            group: 0,
            group_reporting: false,
            stops_others: false,
            stop_reach: Reach::Group,
            flow: Membership::default(),
            steady_state: SteadyState::default(),
            latency_target: LatencyTarget::default(),
            most_latency: None,
            tolerance: Tolerance::default(),
            fills_device: false,
            keep_files: false,
        }
    }

    /// Makes each write durable before the next.
    pub fn sync_each_write(&mut self) {
        self.sync_every = Some((1, Durability::Data));
    }

    pub(crate) fn invalid(&self, problem: impl std::fmt::Display) -> Error {
        Error::Invalid(format!("job {:?}: {problem}", self.name))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        for (option, value, most) in [
            ("bs", self.block_bytes, MAX_BLOCK_BYTES),
            ("bs", self.least_block_bytes(), MAX_BLOCK_BYTES),
            ("nrfiles", self.files.into(), MAX_FILES.into()),
            ("iodepth", self.depth.into(), MAX_DEPTH.into()),
            ("numjobs", self.streams.into(), MAX_STREAMS.into()),
        ] {
            if !(1..=most).contains(&value) {
                return Err(self.invalid(format!("{option} is {value}, not from 1 to {most}")));
            }
        }
        let end = u128::from(self.offset_bytes)
            + u128::from(self.offset_step_bytes) * u128::from(self.streams)
            + u128::from(
                self.size_bytes.max(self.file_bytes.as_ref().map(|it| *it.end())).unwrap_or(0),
            );
        if end > MAX_FILE_BYTES.into() {
            return Err(self.invalid("offset and size reach past the largest possible file"));
        }
        if self
            .runtime
            .unwrap_or_default()
            .max(self.ramp)
            .max(self.start_delay)
            .max(self.think_time)
            .max(self.steady_state.ramp)
            > MAX_TIME
        {
            return Err(self.invalid("a time is longer than ten years"));
        }
        if self.time_based && self.runtime.is_none() {
            return Err(self.invalid("time_based needs a runtime"));
        }
        if self.fills_device && self.pattern == Pattern::RandomWrite && self.size_bytes.is_none() {
            return Err(self.invalid("random writes cannot fill a device without a size"));
        }
        if self.filenames.is_empty() && self.name.contains('/') {
            return Err(self.invalid("a name with a slash cannot name a file; add filename="));
        }
        let shared = self.size_bytes.map(|size| size / self.file_count());
        let least = self.file_bytes.as_ref().map(|range| *range.start()).or(shared);
        least.map_or(Ok(()), |size| self.validate_size(size))
    }

    /// The workload that reads this one's writes back.
    pub(crate) fn reader(&self) -> Self {
        let Self { depth, direct, engine, .. } = *self;
        let (name, verify_pattern) = (self.name.clone(), self.verify_pattern.clone());
        Self {
            name,
            depth,
            direct,
            engine,
            verifies: true,
            verify_pattern,
            dedupe: self.dedupe.clone(),
            tolerance: self.tolerance.clone(),
            ..Self::new(Pattern::Read, self.block_bytes, 0)
        }
    }

    /// Whether each block has contents of its own.
    pub(crate) fn is_stamped(&self) -> bool {
        self.verifies || self.dedupe.percent > 0
    }

    /// One that also writes may read what was there before.
    pub(crate) fn checks_reads(&self) -> bool {
        self.verifies && !self.pattern.writes()
    }

    pub(crate) fn file_count(&self) -> u64 {
        if self.filenames.is_empty() { self.files.into() } else { self.filenames.len() as u64 }
    }

    /// For reads, then for writes.
    pub(crate) fn sizes(&self) -> [BlockSizes; 2] {
        self.block_sizes.clone().unwrap_or([(); 2].map(|()| BlockSizes::fixed(self.block_bytes)))
    }

    pub(crate) fn least_block_bytes(&self) -> u64 {
        let [reads, writes] = self.sizes().map(|sizes| sizes.bounds().0);
        reads.min(writes)
    }

    pub(crate) fn validate_size(&self, size_bytes: u64) -> Result<()> {
        let [reads, writes] = self.sizes().map(|sizes| sizes.bounds().0);
        let (least, block) = (reads.min(writes), reads.max(writes));
        if size_bytes / least * least < block {
            return Err(
                self.invalid(format!("size={size_bytes} is less than one block of {block}"))
            );
        }
        Ok(())
    }

    /// The lengths of the buffers that make up a block, where one holds at most `most_bytes`.
    pub(crate) fn block_parts(&self, most_bytes: usize) -> impl Iterator<Item = usize> + use<> {
        let block = self.block_bytes as usize;
        (0..block).step_by(most_bytes).map(move |start| most_bytes.min(block - start))
    }

    /// Whether every write is durable before the measured time ends.
    pub(crate) fn syncs(&self) -> bool {
        self.end_fsync || self.sync_every.is_some() || self.synchronous.is_some()
    }
}
