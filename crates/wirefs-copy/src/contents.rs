//! Moving the bytes of one file, many chunks at a time.

use std::fs;
use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::task::JoinSet;
use wirefs_client::{Buffer, Client};

use crate::file::File;
use crate::folder::Info;
use crate::job::Job;
use crate::local::{self, blocking};
use crate::location::{At, Failure, Result};

const CHUNK_BYTES: u64 = Buffer::MAX_LEN as u64;
/// The smallest hole worth keeping.
const BLOCK_BYTES: usize = 4096;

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

fn is_sparse(info: &Info) -> bool {
    info.used_bytes < info.len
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
            return Err(Failure::new(&file.shown, ErrorKind::UnexpectedEof, cause));
        }
        Ok(buffer)
    }

    /// Runs `work` on every chunk of `source` that may hold data. Returns how many bytes that was.
    async fn for_each_chunk<F: Future<Output = Result<()>> + Send + 'static>(
        &self,
        source: &File,
        info: &Info,
        work: impl Fn(Range<u64>) -> F,
    ) -> Result<u64> {
        let (mut chunks, mut bytes) = (Chunks::default(), 0);
        let adding = async {
            let mut offset = 0;
            while offset < info.len {
                let data = match is_sparse(info) {
                    true => source.next_data(offset).await?,
                    false => Some(offset..info.len),
                };
                let Some(data) = data else { break };
                offset = data.end.min(info.len);
                for start in (data.start..offset).step_by(Buffer::MAX_LEN) {
                    let permit = self.job.admit_chunk().await?;
                    let range = start..offset.min(start + CHUNK_BYTES);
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

    /// Copies the first `info.len` bytes of `source` into the new file `target`.
    pub async fn copy(&self, source: &Arc<File>, target: &Arc<File>, info: Info) -> Result<()> {
        let copy_chunk = |range: Range<u64>| {
            let (this, source, target) = (self.clone(), source.clone(), target.clone());
            async move {
                let buffer = this.read_exactly(&source, &range).await?;
                let len = buffer.len() as u64;
                match is_sparse(&info) {
                    true => this.write_around_zeros(&target, buffer, range.start).await?,
                    false => target.write_at(buffer, range.start, len == info.len).await?,
                }
                this.job.progress.bytes.fetch_add(len, Relaxed);
                Ok(())
            }
        };
        let copied = self.for_each_chunk(source, &info, copy_chunk).await?;
        if is_sparse(&info) {
            self.job.progress.bytes.fetch_add(info.len - copied, Relaxed);
            target.set_len(info.len).await?;
        }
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
    pub async fn verify(&self, source: &Arc<File>, target: &Arc<File>, info: Info) -> Result<()> {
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
        let compare_chunk = |range: Range<u64>| {
            let (this, source, target) = (self.clone(), source.clone(), target.clone());
            async move {
                let wanted = this.read_exactly(&source, &range).await?;
                let found = this.read_exactly(&target, &range).await?;
                if *wanted == *found {
                    return Ok(());
                }
                let equal = wanted.iter().zip(&*found).take_while(|(a, b)| a == b).count();
                let at = range.start + equal as u64;
                Err(differs(&target, format!("it differs from its source at byte {at}")))
            }
        };
        self.for_each_chunk(source, &info, compare_chunk).await.map(drop)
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
        assert_eq!(data_runs(&bytes), []);
        for at in [BLOCK_BYTES, 3 * BLOCK_BYTES - 1, 4 * BLOCK_BYTES + 9] {
            bytes[at] = 1;
        }
        assert_eq!(data_runs(&bytes), [4096..12288, 16384..16394]);
    }
}
