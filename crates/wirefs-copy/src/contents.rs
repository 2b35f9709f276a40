//! Moving the bytes of one file, many chunks at a time.

use std::fs;
use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use tokio::task::JoinSet;
use wirefs_client::{Buffer, Client, FileKind};

use crate::failure::{At, Failure, Result};
use crate::file::{File, Opened};
use crate::info::Info;
use crate::job::Job;
use crate::local::{self, blocking};

const CHUNK_BYTES: u64 = Buffer::MAX_LEN as u64;
/// The smallest hole worth keeping.
const BLOCK_BYTES: usize = 4096;

/// The longest tick of the clock that stamps files. A change within it may leave the same time.
const TICK: Duration = Duration::from_millis(10);
/// The kind of the failure to copy a source that changed meanwhile.
pub(crate) const CHANGED: ErrorKind = ErrorKind::UnexpectedEof;

pub(crate) fn changed_meanwhile(path: &Path) -> Failure {
    Failure::new(path, CHANGED, "it changed while it was being copied")
}

pub(crate) fn not_copied(path: &Path) -> Failure {
    Failure::new(path, ErrorKind::Unsupported, "devices, sockets and FIFOs are not copied")
}

/// One copy from a source to a destination, at least one of which is remote.
#[derive(Clone)]
pub(crate) struct Transfer {
    pub job: Arc<Job>,
    /// The remote end, whose buffers need no copy.
    pub client: Client,
}

/// The chunks of a file that are in flight.
#[derive(Default)]
struct Chunks(JoinSet<Result<()>>);

impl Chunks {
    /// Fails if an earlier chunk has.
    fn add(&mut self, chunk: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
        self.0.spawn(chunk);
        std::iter::from_fn(|| self.0.try_join_next())
            .try_for_each(|chunk| chunk.at(Path::new(""))?)
    }

    /// Waits for all of them even after a failure, so that no write outlives its file's removal.
    async fn finish(self, adding: Result<()>) -> Result<()> {
        self.0.join_all().await.into_iter().fold(adding, Result::and)
    }
}

/// The runs of blocks in `bytes` that are not all zeros.
fn data_runs(bytes: &[u8]) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (block, start) in bytes.chunks(BLOCK_BYTES).zip((0..).step_by(BLOCK_BYTES)) {
        match runs.last_mut() {
            _ if block == &[0; BLOCK_BYTES][..block.len()] => {}
            Some(run) if run.end == start => run.end += block.len(),
            _ => runs.push(start..start + block.len()),
        }
    }
    runs
}

impl Transfer {
    fn buffer(&self, len: usize) -> Buffer {
        self.client.buffer(len).expect("a chunk is no longer than a buffer may be")
    }

    async fn read_exactly(&self, file: &File, range: &Range<u64>) -> Result<Buffer> {
        let len = (range.end - range.start) as usize;
        let buffer = file.read_at(self.buffer(len), range.start).await?;
        if buffer.len() < len {
            let cause = "it shrank while it was being copied";
            return Err(Failure::new(&file.shown, CHANGED, cause));
        }
        Ok(buffer)
    }

    /// Runs `work` on every chunk of `range` that may hold data. Returns how many bytes that was.
    async fn for_each_chunk<F: Future<Output = Result<()>> + Send + 'static>(
        &self,
        sparse_source: Option<&File>,
        range: Range<u64>,
        work: impl Fn(Range<u64>) -> F,
    ) -> Result<u64> {
        let (mut chunks, mut bytes, step) = (Chunks::default(), 0, self.job.chunk_bytes());
        let adding = async {
            let mut offset = range.start;
            while offset < range.end {
                let data = match sparse_source {
                    Some(source) => source.next_data(offset).await?,
                    None => Some(offset..range.end),
                };
                let Some(data) = data else { break };
                offset = data.end.min(range.end);
                for start in (data.start..offset).step_by(step as usize) {
                    let range = start..offset.min(start + step);
                    self.job.pace(range.end - range.start).await?;
                    let permit = self.job.admit_chunk().await?;
                    bytes += range.end - range.start;
                    let chunk = work(range);
                    chunks.add(async move { chunk.await.map(|()| drop(permit)) })?;
                }
            }
            Ok(())
        };
        let adding = adding.await;
        chunks.finish(adding).await.map(|()| bytes)
    }

    /// The state of the open `source`, from which any later change will differ. The listing may be
    /// old, and another file may have taken the name since.
    pub async fn examine(&self, source: &File) -> Result<Info> {
        let mut info = source.info().await?;
        if SystemTime::now().duration_since(info.changed).is_ok_and(|age| age < 2 * TICK) {
            tokio::time::sleep(TICK).await;
            info = source.info().await?;
        }
        if info.kind != FileKind::File {
            return Err(not_copied(&source.shown));
        }
        self.job.progress.found_bytes.fetch_add(info.len, Relaxed);
        Ok(info)
    }

    /// Copies `source`, whose state is `info`, into the new file `target`.
    pub async fn copy_all(&self, source: &Arc<File>, target: &Arc<File>, info: Info) -> Result<()> {
        self.begin(source, target, info).await?;
        self.copy_range(source, target, info, 0..info.len).await?;
        self.conclude(source, target, info).await
    }

    /// Does what copying the ranges of `source` would leave undone.
    pub async fn begin(&self, source: &File, target: &Arc<File>, info: Info) -> Result<()> {
        match &source.opened {
            // Files in /proc have contents and no length.
            Opened::Local(file) if info.len == 0 => {
                self.drain(file.clone(), &source.shown, target).await
            }
            _ if info.is_sparse() => target.set_len(info.len).await,
            _ => Ok(()),
        }
    }

    /// Fails if `target` may be a mix of two states of `source`, or if `--verify` finds it wrong.
    pub async fn conclude(&self, source: &Arc<File>, target: &Arc<File>, info: Info) -> Result<()> {
        let now = source.info().await?;
        if now.has_changed_since(&info) && (now.len, info.len) != (0, 0) {
            return Err(changed_meanwhile(&source.shown));
        }
        if self.job.options.verify { self.verify(source, target, info).await } else { Ok(()) }
    }

    /// Where a range from `offset` ends that holds at most `bytes` of data.
    pub async fn end_of_segment(
        &self,
        source: &File,
        info: &Info,
        offset: u64,
        bytes: u64,
    ) -> Result<u64> {
        let start = match info.is_sparse() && info.len.saturating_sub(offset) > bytes {
            true => source.next_data(offset).await?.map_or(info.len, |data| data.start),
            false => offset,
        };
        Ok(info.len.min(start.saturating_add(bytes)))
    }

    pub async fn copy_range(
        &self,
        source: &Arc<File>,
        target: &Arc<File>,
        info: Info,
        range: Range<u64>,
    ) -> Result<()> {
        let copy_chunk = |range: Range<u64>| {
            let (this, source, target) = (self.clone(), source.clone(), target.clone());
            async move {
                let buffer = this.read_exactly(&source, &range).await?;
                let len = buffer.len() as u64;
                match info.is_sparse() {
                    true => this.write_around_zeros(&target, buffer, range.start).await?,
                    false => target.write_at(buffer, range.start, len == info.len).await?,
                }
                this.job.progress.bytes.fetch_add(len, Relaxed);
                this.job.progress.sent_bytes.fetch_add(len, Relaxed);
                Ok(())
            }
        };
        let (len, sparse) = (range.end - range.start, info.is_sparse().then_some(&**source));
        let copied = self.for_each_chunk(sparse, range, copy_chunk).await?;
        self.job.progress.bytes.fetch_add(len - copied, Relaxed);
        Ok(())
    }

    async fn write_around_zeros(&self, target: &File, chunk: Buffer, offset: u64) -> Result<()> {
        for run in data_runs(&chunk) {
            let mut part = chunk.clone();
            if run.len() < chunk.len() {
                part = self.buffer(run.len());
                part.copy_from_slice(&chunk[run.clone()]);
            }
            target.write_at(part, offset + run.start as u64, false).await?;
        }
        Ok(())
    }

    /// Reads both files again, and fails if they differ.
    async fn verify(&self, source: &Arc<File>, target: &Arc<File>, info: Info) -> Result<()> {
        let differs = |target: &File, cause: String| {
            Failure::new(
                &target.shown,
                ErrorKind::InvalidData,
                &format!("--verify failed: {cause}"),
            )
        };
        target.settle().await?;
        let (wanted, found) = (source.info().await?.len, target.info().await?.len);
        if wanted != found {
            return Err(differs(target, format!("it has {found} bytes, and its source {wanted}")));
        }
        match self.first_difference(source, target, info).await? {
            Some(at) => Err(differs(target, format!("it differs from its source at byte {at}"))),
            None => Ok(()),
        }
    }

    /// Compares two files of `info.len` bytes, and gives the offset of a byte that differs.
    pub async fn first_difference(
        &self,
        source: &Arc<File>,
        target: &Arc<File>,
        info: Info,
    ) -> Result<Option<u64>> {
        let first = Arc::new(AtomicU64::new(u64::MAX));
        let compare_chunk = |range: Range<u64>| {
            let (this, source, target) = (self.clone(), source.clone(), target.clone());
            let first = first.clone();
            async move {
                let (wanted, found) = tokio::try_join!(
                    this.read_exactly(&source, &range),
                    this.read_exactly(&target, &range)
                )?;
                if *wanted == *found {
                    return Ok(());
                }
                let equal = wanted.iter().zip(&*found).take_while(|(a, b)| a == b).count();
                first.fetch_min(range.start + equal as u64, Relaxed);
                Err(Failure::new(&target.shown, ErrorKind::InvalidData, "it differs"))
            }
        };
        // Either may have data where the other has a hole.
        let compare = async {
            self.for_each_chunk(info.is_sparse().then_some(source), 0..info.len, compare_chunk)
                .await?;
            if info.is_sparse() {
                self.for_each_chunk(Some(target), 0..info.len, compare_chunk).await?;
            }
            Ok(None)
        };
        match (compare.await, first.load(Relaxed)) {
            (outcome, u64::MAX) => outcome,
            (_, at) => Ok(Some(at)),
        }
    }

    /// Copies a pipe, or any file that can only be read in order, to its end.
    pub async fn drain(&self, pipe: Arc<fs::File>, shown: &Path, target: &Arc<File>) -> Result<()> {
        let mut chunks = Chunks::default();
        let adding = async {
            let mut offset = 0;
            loop {
                let permit = self.job.admit_chunk().await?;
                let (pipe, mut buffer) = (pipe.clone(), self.buffer(Buffer::MAX_LEN));
                let read = blocking(move || {
                    let len = local::fill(&mut buffer, |rest, _| (&*pipe).read(rest))?;
                    buffer.set_len(len);
                    std::io::Result::Ok(buffer)
                });
                let buffer = self.job.unless_stopped(read).await?.at(shown)?;
                let (target, len) = (target.clone(), buffer.len() as u64);
                let write = async move { target.write_at(buffer, offset, false).await };
                chunks.add(async move { write.await.map(|()| drop(permit)) })?;
                self.job.progress.bytes.fetch_add(len, Relaxed);
                self.job.progress.sent_bytes.fetch_add(len, Relaxed);
                offset += len;
                if len < CHUNK_BYTES {
                    return Ok(());
                }
            }
        };
        let adding = adding.await;
        chunks.finish(adding).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_data_leave_out_whole_blocks_of_zeros() {
        let mut bytes = vec![0; 4 * BLOCK_BYTES + 10];
        assert!(data_runs(&bytes).is_empty());
        for at in [BLOCK_BYTES, 3 * BLOCK_BYTES - 1, 4 * BLOCK_BYTES + 9] {
            bytes[at] = 1;
        }
        assert_eq!(data_runs(&bytes), [4096..12288, 16384..16394]);
    }
}
