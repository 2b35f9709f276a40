//! The description of a load.

use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, Result};

const MAX_DEPTH: u32 = 4096;
const MAX_STREAMS: u32 = 4096;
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

/// One load: some identical streams, each on a thread of its own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Workload {
    /// Stream N uses the file `<name>.<N>.0` in the target folder.
    pub name: String,
    /// A file in the target folder for all streams to share. If it exists, writes overwrite it.
    pub filename: Option<PathBuf>,
    /// The direction and order of the operations.
    pub pattern: Pattern,
    /// The size of each operation.
    pub block_bytes: u64,
    /// Operations in flight in each stream.
    pub depth: u32,
    /// How many streams run at once.
    pub streams: u32,
    /// Whether to go past this host's page cache. An `nfs://` target always does.
    pub direct: bool,
    /// Whether to drop the file from this host's page cache first.
    pub invalidate: bool,
    /// The bytes that each stream covers; `None` is all of an existing file.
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

    pub(crate) directory: PathBuf,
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
    pub(crate) stops_others: bool,
    pub(crate) keep_files: bool,
}

impl Workload {
    /// One buffered stream of depth 1 that passes once over `size_bytes`.
    pub fn new(pattern: Pattern, block_bytes: u64, size_bytes: u64) -> Self {
        Self {
            name: "wirefs-bench".into(),
            filename: None,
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
            directory: PathBuf::new(),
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
            stops_others: false,
            keep_files: false,
        }
    }

    pub(crate) fn invalid(&self, problem: impl std::fmt::Display) -> Error {
        Error::Invalid(format!("job {:?}: {problem}", self.name))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        for (option, value, most) in [
            ("bs", self.block_bytes, MAX_BLOCK_BYTES),
            ("iodepth", self.depth.into(), MAX_DEPTH.into()),
            ("numjobs", self.streams.into(), MAX_STREAMS.into()),
        ] {
            if !(1..=most).contains(&value) {
                return Err(self.invalid(format!("{option} is {value}, not from 1 to {most}")));
            }
        }
        let end = u128::from(self.offset_bytes)
            + u128::from(self.offset_step_bytes) * u128::from(self.streams)
            + u128::from(self.size_bytes.unwrap_or(0));
        if end > MAX_FILE_BYTES.into() {
            return Err(self.invalid("offset and size reach past the largest possible file"));
        }
        if self.runtime.unwrap_or_default().max(self.ramp).max(self.start_delay) > MAX_TIME {
            return Err(self.invalid("a time is longer than ten years"));
        }
        if self.time_based && self.runtime.is_none() {
            return Err(self.invalid("time_based needs a runtime"));
        }
        if self.filename.is_none() && self.name.contains('/') {
            return Err(self.invalid("a name with a slash cannot name a file; add filename="));
        }
        self.size_bytes.map_or(Ok(()), |size| self.validate_size(size))
    }

    pub(crate) fn validate_size(&self, size_bytes: u64) -> Result<()> {
        if size_bytes < self.block_bytes {
            let block = self.block_bytes;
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
