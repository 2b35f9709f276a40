//! Sets a local file up as fio would, runs a stream on it, and judges the part of the cache.

use std::fs::{self, File};
use std::io;
use std::num::NonZeroU64;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;

use rustix::fs::{Advice, FallocateFlags, OFlags, fadvise, fallocate};
use rustix::io::Errno;
use wirefs_sys::buffer::{Budget, Buffer, MAX_PAYLOAD_BYTES, Pool};
use wirefs_sys::ring::Ring;

use super::{calls, ring};
use crate::cache::{self, Backing, Evidence};
use crate::error::{Context, Error, Result};
use crate::folder::{Assignment, Engine, Task};
use crate::picker::{Direction, Operation};
use crate::stream::{Control, Finished, Stream};
use crate::usage::Crew;
use crate::verify::Stamp;
use crate::workload::{Durability, Queueing, Workload};

/// The memory for one operation: more than one buffer if it is larger than a buffer can be.
pub(super) type Block = Vec<Buffer>;

pub(super) struct OpenFile {
    pub file: File,
    path: PathBuf,
    direct: bool,
    stamp: Option<Stamp>,
    checks_reads: bool,
}

pub(super) struct LocalEngine<'a> {
    task: Task<'a>,
    files: Vec<OpenFile>,
    blocks: Vec<Block>,
    ring: Option<Ring<ring::Issued>>,
    warnings: Vec<String>,
}

impl<'a> LocalEngine<'a> {
    pub fn open(folder: &Path, task: Task<'a>) -> Result<Self> {
        let workload = task.workload;
        let open = |assignment: &Assignment| {
            let (path, stamp) = (folder.join(&assignment.name), task.stamp(assignment));
            let (direct, checks_reads) = (workload.direct, workload.checks_reads());
            let file = OpenFile { file: open(&path, task)?, path, direct, stamp, checks_reads };
            file.prepare(workload, assignment).map(|()| file)
        };
        let files = task.files.iter().map(open).collect::<Result<Vec<_>>>()?;
        let mut warnings = Vec::new();
        let wants_ring = match workload.engine {
            Queueing::ByDepth => workload.depth > 1,
            queueing => queueing == Queueing::Ring,
        };
        let ring = wants_ring.then(|| {
            let clones = files.iter().map(|file| file.file.try_clone().map(Into::into));
            Ring::new(clones.collect::<io::Result<_>>()?, workload.depth)
        });
        let ring = ring.transpose().unwrap_or_else(|error| {
            warnings
                .push(format!("io_uring is not available ({error}), so threads keep the depth"));
            None
        });
        Ok(Self { task, files, blocks: blocks(task), ring, warnings })
    }
}

impl Engine for LocalEngine<'_> {
    fn run(self: Box<Self>, control: Control) -> Result<Finished> {
        let Self { task, files, blocks, ring, warnings } = *self;
        let workload = task.workload;
        let crew = Crew::of_this_thread(ring.is_some() || workload.depth > 1);
        let mut stream = Stream::start(workload, task.plan(), crew, control);
        let finish = |stream: &mut Stream, engine| {
            if stream.needs_final_sync() {
                files.iter().try_for_each(|file| file.sync(Durability::DataAndMetadata, stream))?;
            }
            Ok(stream.finish(engine))
        };
        let mut finished = match ring {
            Some(mut ring) => {
                ring::run(&mut ring, &files, blocks, &mut stream)?;
                finish(&mut stream, "io_uring")
            }
            None => {
                let engine = if workload.depth == 1 { "psync" } else { "threads" };
                calls::run(&files, blocks, &Mutex::new(stream), |stream| finish(stream, engine))
            }
        }?;
        finished.outcome.cache = files[0].evidence(task, &finished).verdict(workload);
        finished.outcome.warnings.extend(warnings);
        Ok(finished)
    }
}

fn open(path: &Path, task: Task) -> Result<File> {
    let workload = task.workload;
    let writes = workload.pattern.writes();
    let mut flags = match workload.synchronous {
        Some(Durability::Data) => OFlags::DSYNC,
        Some(Durability::DataAndMetadata) => OFlags::SYNC,
        None => OFlags::empty(),
    };
    flags.set(OFlags::DIRECT, workload.direct);
    // open(2): on a block device, O_EXCL fails if it is mounted. Only one stream can hold it, and
    // if that one fails, none starts.
    let is_device = fs::metadata(path).is_ok_and(|found| found.file_type().is_block_device());
    flags.set(OFlags::EXCL, is_device && writes && task.stream == 0);
    match File::options().read(true).write(writes).custom_flags(flags.bits() as i32).open(path) {
        Err(error) if workload.direct && Errno::from_io_error(&error) == Some(Errno::INVAL) => {
            Err(Error::DirectUnsupported(path.to_owned()))
        }
        result => result.doing(|| format!("open {}", path.display())),
    }
}

fn blocks(task: Task) -> Vec<Block> {
    // `Bench` has checked the total against this host's memory.
    let pool = Pool::new(Budget::new(usize::MAX));
    let mut fill = task.filler();
    let mut block = || {
        let buffer = |length| {
            let mut buffer = pool.take_anyway(length);
            fill(&mut buffer);
            buffer
        };
        task.workload.block_parts(MAX_PAYLOAD_BYTES).map(buffer).collect()
    };
    (0..task.workload.depth).map(|_| block()).collect()
}

impl OpenFile {
    fn prepare(
        &self,
        workload: &Workload,
        Assignment { region, is_scratch, .. }: &Assignment,
    ) -> Result<()> {
        let length = region.end - region.start;
        if workload.preallocate
            && !workload.fills_device
            && *is_scratch
            && !workload.pattern.reads()
        {
            match fallocate(&self.file, FallocateFlags::empty(), region.start, length) {
                Ok(()) | Err(Errno::OPNOTSUPP | Errno::NOSYS) => {}
                Err(error) => Err(error)
                    .doing(|| format!("reserve {length} bytes for {}", self.path.display()))?,
            }
        }
        let advise = |advice| {
            fadvise(&self.file, region.start, NonZeroU64::new(length), advice)
                .doing(|| format!("advise the kernel on {}", self.path.display()))
        };
        if workload.invalidate {
            // Dirty pages cannot be dropped. A read-only file system has none, and may refuse.
            if workload.pattern.reads() {
                let _ = self.file.sync_data();
            }
            advise(Advice::DontNeed)?;
        }
        if workload.advise {
            advise(if workload.pattern.is_random() { Advice::Random } else { Advice::Sequential })?;
        }
        Ok(())
    }

    /// Gives `block` the length of `operation`, and the contents of a write that is to be verified.
    pub fn load(&self, block: &mut Block, operation: Operation) {
        let mut parts = operation.parts(MAX_PAYLOAD_BYTES);
        for buffer in block {
            let (offset, len) = parts.next().unwrap_or_default();
            buffer.set_len(len);
            if let Some(stamp) =
                self.stamp.as_ref().filter(|_| operation.direction == Direction::Write)
            {
                stamp.fill(buffer, offset);
            }
        }
    }

    fn check(&self, block: &Block, operation: Operation) -> io::Result<()> {
        let Some(stamp) = &self.stamp else { return Ok(()) };
        let mut parts = block.iter().zip(operation.parts(MAX_PAYLOAD_BYTES));
        parts.try_for_each(|(buffer, (offset, _))| stamp.check(buffer, offset))
    }

    /// Turns a system call's result into the bytes moved, or an error that says where.
    pub fn moved(
        &self,
        block: &Block,
        operation: Operation,
        result: io::Result<usize>,
    ) -> Result<usize> {
        let misaligned = |error: &io::Error| Errno::from_io_error(error) == Some(Errno::INVAL);
        let result = match result {
            Ok(0) if operation.direction == Direction::Read => {
                Err(io::ErrorKind::UnexpectedEof.into())
            }
            Ok(0) => Err(io::ErrorKind::WriteZero.into()),
            Ok(bytes) if self.checks_reads && bytes < operation.bytes => {
                Err(io::ErrorKind::UnexpectedEof.into())
            }
            Ok(bytes) if self.checks_reads => self.check(block, operation).map(|()| bytes),
            Err(error) if self.direct && misaligned(&error) => Err(io::Error::new(
                error.kind(),
                "direct I/O needs bs and offset to be multiples of the device's sector size",
            )),
            result => result,
        };
        result.doing(|| operation.describe(&self.path))
    }

    pub fn flush(&self, durability: Durability) -> Result<()> {
        let result = match durability {
            Durability::Data => self.file.sync_data(),
            Durability::DataAndMetadata => self.file.sync_all(),
        };
        result.doing(|| format!("sync {}", self.path.display()))
    }

    pub fn sync(&self, durability: Durability, stream: &mut Stream) -> Result<()> {
        let started = Instant::now();
        stream.synced(self.flush(durability), started)
    }

    fn evidence(&self, task: Task, finished: &Finished) -> Evidence {
        let (backing, read_bytes) = (Backing::of(&self.file), finished.outcome.read.bytes);
        let in_doubt = !self.direct && read_bytes > 0 && backing != Backing::Memory;
        let counted = backing == Backing::Disk
            || finished.fetched_bytes > 0
            || in_doubt && cache::counts_misses(&self.file);
        Evidence {
            backing,
            direct: self.direct,
            region_bytes: (task.files.iter().map(|file| file.region.end - file.region.start))
                .fold(0, u64::saturating_add),
            read_bytes,
            fetched_bytes: counted.then_some(finished.fetched_bytes),
        }
    }
}
