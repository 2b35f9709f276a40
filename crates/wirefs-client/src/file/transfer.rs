//! Fits buffers to the server's I/O size, and finishes what the server does only in part.

use std::io::ErrorKind;

use futures_util::{StreamExt, TryStreamExt, stream};
use wirefs_sys::buffer::Buffer;

use super::Inner;
use crate::protocol::{Extent, Filled, Written};
use crate::{Error, Result, buffer};

/// How many parts of one buffer are in flight at once.
pub(super) const PARTS_IN_FLIGHT: usize = 32;

fn no_progress() -> Error {
    Error::new(ErrorKind::InvalidData, "the server moved no bytes, and gave no reason")
}

impl Extent {
    /// The part that starts `start` bytes in, of at most `len` bytes.
    fn part(&self, start: usize, len: usize) -> Self {
        let first = self.range.start + start;
        let range = first..self.range.end.min(first.saturating_add(len));
        Self { offset: self.offset + start as u64, buffer: self.buffer.clone(), range }
    }
}

impl Inner {
    /// Fills `sink`, or shortens it to the end of the file.
    pub(super) async fn fill(&self, sink: Buffer, offset: u64) -> Result<Buffer> {
        match sink.len() {
            0 => Ok(sink),
            len if len <= self.server.negotiated().read_size => self.fill_whole(sink, offset).await,
            _ => Box::pin(self.fill_in_parts(sink, offset)).await,
        }
    }

    async fn fill_whole(&self, sink: Buffer, offset: u64) -> Result<Buffer> {
        let len = sink.len();
        match self.protocol().read(&self.opened, offset, sink).await? {
            Filled { data, eof } if eof || data.len() == len => Ok(data),
            Filled { data, .. } => Box::pin(self.fill_rest(data, offset, len)).await,
        }
    }

    /// A server may return less than was asked before the end of the file (RFC 1813 §3.3.6).
    async fn fill_rest(&self, mut sink: Buffer, offset: u64, len: usize) -> Result<Buffer> {
        while sink.len() < len {
            let (filled, pool) = (sink.len(), &self.server.rpc.caller().pool);
            let rest = buffer::take(pool, len - filled);
            let Filled { data, eof } =
                self.protocol().read(&self.opened, offset + filled as u64, rest).await?;
            sink.set_len(filled + data.len());
            sink[filled..].copy_from_slice(&data);
            match (eof, data.len()) {
                (true, _) => break,
                (false, 0) => return Err(no_progress()),
                _ => {}
            }
        }
        Ok(sink)
    }

    async fn fill_in_parts(&self, mut sink: Buffer, offset: u64) -> Result<Buffer> {
        let (len, size) = (sink.len(), self.server.negotiated().read_size);
        let pool = &self.server.rpc.caller().pool;
        let read = |start: usize| {
            self.fill_whole(buffer::take(pool, size.min(len - start)), offset + start as u64)
        };
        let mut parts = stream::iter((0..len).step_by(size)).map(read).buffered(PARTS_IN_FLIGHT);
        let (mut filled, mut ended) = (0, false);
        // Parts past the end are awaited too, since a dropped call leaves its slot in doubt.
        while let Some(part) = parts.try_next().await? {
            if !ended {
                sink[filled..][..part.len()].copy_from_slice(&part);
                (filled, ended) = (filled + part.len(), part.len() < size);
            }
        }
        sink.set_len(filled);
        Ok(sink)
    }

    /// Writes all of `extent`, and tells `note` of each part that the server has taken.
    pub(super) async fn send(
        &self,
        extent: Extent,
        stable: bool,
        note: &(impl Fn(Extent, Written) + Sync),
    ) -> Result<()> {
        let (len, size) = (extent.range.len(), self.server.negotiated().write_size);
        if len <= size {
            return self.send_whole(extent, stable, note).await;
        }
        let send = |start| self.send_whole(extent.part(start, size), stable, note);
        let parts = stream::iter((0..len).step_by(size)).map(send);
        Box::pin(parts.buffer_unordered(PARTS_IN_FLIGHT).try_collect()).await
    }

    async fn send_whole(
        &self,
        mut extent: Extent,
        stable: bool,
        note: &impl Fn(Extent, Written),
    ) -> Result<()> {
        while !extent.range.is_empty() {
            let written = self.protocol().write(&self.opened, &extent, stable).await?;
            let count = written.count;
            match count {
                0 => return Err(no_progress()),
                _ if count > extent.range.len() => return Err(Error::malformed()),
                _ => note(extent.part(0, count), written),
            }
            extent.offset += count as u64;
            extent.range.start += count;
        }
        Ok(())
    }
}
