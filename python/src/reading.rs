//! Reading into Python's memory, and ahead of it.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::task::{JoinHandle, JoinSet};
use wirefs_client::{Buffer, Client, File};

use crate::buffer::Span;
use crate::fault::Result;
use crate::process::Process;

const LEAST_AHEAD_BYTES: u64 = 256 << 10;
const MOST_AHEAD_BYTES: u64 = 16 << 20;

/// A file, and the client whose buffers it fills.
#[derive(Clone)]
pub struct Source {
    pub process: &'static Process,
    pub client: Client,
    pub file: Arc<File>,
}

impl Source {
    async fn read(&self, offset: u64, len: usize) -> Result<Buffer> {
        Ok(self.file.read_at(self.client.buffer(len)?, offset).await?)
    }

    /// Fills `start..end` of `span`, whose first byte stands for the file's at `offset`. Returns
    /// where the data ends, which is early only at the end of the file.
    pub async fn fill(&self, span: &Span, offset: u64, start: usize, end: usize) -> Result<usize> {
        let (mut parts, mut filled) = (JoinSet::<Result<Option<usize>>>::new(), end);
        for at in (start..end).step_by(Buffer::MAX_LEN) {
            let permit = self.process.reads.acquire().await;
            while let Some(part) = parts.try_join_next() {
                filled = part??.unwrap_or(end).min(filled);
            }
            if filled < end {
                break;
            }
            let (this, span, len) = (self.clone(), span.clone(), Buffer::MAX_LEN.min(end - at));
            // The task that gets the data copies it, while it is still in the processor's cache.
            parts.spawn(async move {
                let (data, _permit) =
                    (this.read(offset.saturating_add(at as u64), len).await?, permit);
                span.fill(at, &data)?;
                Ok((data.len() < len).then_some(at + data.len()))
            });
        }
        while let Some(part) = parts.join_next().await {
            filled = part??.unwrap_or(end).min(filled);
        }
        Ok(filled)
    }
}

enum Data {
    Coming(JoinHandle<Result<Buffer>>),
    Here(Buffer),
}

struct Block {
    start: u64,
    end: u64,
    data: Data,
}

/// What has been asked for beyond the last read. It grows while reads follow one another.
pub struct Ahead {
    blocks: VecDeque<Block>,
    /// Where a read would start that follows the last.
    expected: u64,
    window_bytes: u64,
    /// Nothing from here on is read.
    end: u64,
}

impl Ahead {
    /// `first` is the file's data at `start`.
    pub fn new(first: Buffer, start: u64, end: u64) -> Self {
        let block = Block { start, end: start + first.len() as u64, data: Data::Here(first) };
        Self { blocks: [block].into(), expected: start, window_bytes: 0, end }
    }

    pub async fn read(&mut self, source: &Source, span: &Span, offset: u64) -> Result<usize> {
        let len = self.end.saturating_sub(offset).min(span.len() as u64) as usize;
        self.blocks.retain(|block| block.end > offset);
        if self.blocks.front().is_some_and(|block| block.start > offset) {
            self.blocks.clear();
        }
        let mut filled = self.take(span, offset, len).await.inspect_err(|_| self.blocks.clear())?;
        // A reader that skips a little, as that of a tar file does, is still going in order.
        let is_in_order = offset == self.expected || filled > 0 && self.window_bytes > 0;
        if filled < len {
            filled = source.fill(span, offset, filled, len).await?;
        }
        let wider =
            (2 * self.window_bytes.max(len as u64)).clamp(LEAST_AHEAD_BYTES, MOST_AHEAD_BYTES);
        self.window_bytes = if is_in_order { wider } else { 0 };
        self.expected = offset + filled as u64;
        self.ask_for_more(source);
        Ok(filled)
    }

    /// Copies what the blocks have of the `len` bytes at `offset`.
    async fn take(&mut self, span: &Span, offset: u64, len: usize) -> Result<usize> {
        let mut filled = 0;
        while let Some(block) = self.blocks.front_mut().filter(|_| filled < len) {
            let data = match &mut block.data {
                Data::Coming(task) => task.await??,
                Data::Here(data) => data.clone(),
            };
            let rest = data.get((offset + filled as u64 - block.start) as usize..).unwrap_or(&[]);
            let count = rest.len().min(len - filled);
            block.data = Data::Here(data.clone());
            span.fill(filled, &rest[..count])?;
            filled += count;
            if (data.len() as u64) < block.end - block.start {
                // The file has shrunk.
                self.blocks.clear();
            } else if count == rest.len() {
                self.blocks.pop_front();
            }
        }
        Ok(filled)
    }

    fn ask_for_more(&mut self, source: &Source) {
        let mut start = self.blocks.back().map_or(self.expected, |block| block.end);
        while start < self.end.min(self.expected + self.window_bytes) {
            let end = self.end.min(start + self.window_bytes.min(Buffer::MAX_LEN as u64));
            let source = source.clone();
            let read =
                tokio::spawn(async move { source.read(start, (end - start) as usize).await });
            self.blocks.push_back(Block { start, end, data: Data::Coming(read) });
            start = end;
        }
    }
}
