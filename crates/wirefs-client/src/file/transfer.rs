//! Fits buffers to the server's I/O size and stripes, and finishes what is done only in part.

use std::io::ErrorKind;
use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, stream};
use wirefs_sys::buffer::Buffer;

use super::Inner;
use crate::protocol::{Extent, Filled, Written};
use crate::v4::pnfs::Striping;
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

/// How a write is sent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sending {
    Unstable,
    Stable,
    /// Unstable, and to no data server, since one of those may be why it was lost.
    Again,
}

impl Inner {
    fn striping_for(&self, offset: u64, len: usize) -> Option<&Striping> {
        self.striping.as_ref().filter(|striping| striping.may_serve(offset + len as u64))
    }

    /// How much from `offset` on one call should carry, if it can carry `size`.
    fn call_bytes(&self, offset: u64, size: usize) -> usize {
        let units = self.striping.as_ref().and_then(|striping| striping.units(offset));
        units.map_or(size, |units| units.rest(offset).min(size))
    }

    /// Cuts the `len` bytes at `offset` into calls.
    fn parts(&self, offset: u64, len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
        let from = move |start: usize| {
            (start < len)
                .then(|| start..len.min(start + self.call_bytes(offset + start as u64, size)))
        };
        std::iter::successors(from(0), move |last| from(last.end))
    }

    /// Makes one READ.
    async fn read(&self, offset: u64, mut sink: Buffer) -> Result<Filled> {
        let len = sink.len();
        if let Some(striping) = self.striping_for(offset, len) {
            sink = Box::pin(striping.read(&self.opened, offset, sink)).await;
            if !sink.is_empty() {
                return Ok(Filled { data: sink, eof: false });
            }
            sink.set_len(len);
            self.publish().await?;
        }
        self.protocol().read(&self.opened, offset, sink).await
    }

    /// Makes one WRITE.
    async fn write_once(&self, extent: &Extent, how: Sending) -> Result<Written> {
        let stable = how == Sending::Stable;
        if let Some(striping) = self.striping_for(extent.offset, extent.range.len())
            && how != Sending::Again
            && let Some(written) = Box::pin(striping.write(&self.opened, extent, stable)).await
        {
            return Ok(written);
        }
        self.protocol().write(&self.opened, extent, stable).await
    }

    /// Fills `sink`, or shortens it to the end of the file.
    pub(super) async fn fill(&self, sink: Buffer, offset: u64) -> Result<Buffer> {
        match sink.len() {
            0 => Ok(sink),
            len if len <= self.call_bytes(offset, self.server.negotiated().read_size) => {
                self.fill_whole(sink, offset).await
            }
            _ => Box::pin(self.fill_in_parts(sink, offset)).await,
        }
    }

    async fn fill_whole(&self, sink: Buffer, offset: u64) -> Result<Buffer> {
        let len = sink.len();
        match self.read(offset, sink).await? {
            Filled { data, eof } if eof || data.len() == len => Ok(data),
            Filled { data, .. } => Box::pin(self.fill_rest(data, offset, len)).await,
        }
    }

    /// A server may return less than was asked before the end of the file (RFC 1813 §3.3.6).
    async fn fill_rest(&self, mut sink: Buffer, offset: u64, len: usize) -> Result<Buffer> {
        while sink.len() < len {
            let (filled, pool) = (sink.len(), &self.server.rpc.caller().pool);
            let rest = buffer::take(pool, len - filled);
            let Filled { data, eof } = self.read(offset + filled as u64, rest).await?;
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
        let read = |part: Range<usize>| async move {
            let data =
                self.fill_whole(buffer::take(pool, part.len()), offset + part.start as u64).await?;
            Ok::<_, Error>((data, part.len()))
        };
        let mut parts =
            stream::iter(self.parts(offset, len, size)).map(read).buffered(PARTS_IN_FLIGHT);
        let (mut filled, mut ended) = (0, false);
        // Parts past the end are awaited too, since a dropped call leaves its slot in doubt.
        while let Some((part, asked)) = parts.try_next().await? {
            if !ended {
                sink[filled..][..part.len()].copy_from_slice(&part);
                (filled, ended) = (filled + part.len(), part.len() < asked);
            }
        }
        sink.set_len(filled);
        Ok(sink)
    }

    /// Writes all of `extent`, and tells `note` of each part that the server has taken.
    pub(super) async fn send(
        &self,
        extent: Extent,
        how: Sending,
        note: &(impl Fn(Extent, Written) + Sync),
    ) -> Result<()> {
        let (len, size) = (extent.range.len(), self.server.negotiated().write_size);
        if len <= self.call_bytes(extent.offset, size) {
            return self.send_whole(extent, how, note).await;
        }
        let send =
            |part: Range<usize>| self.send_whole(extent.part(part.start, part.len()), how, note);
        let parts = stream::iter(self.parts(extent.offset, len, size)).map(send);
        Box::pin(parts.buffer_unordered(PARTS_IN_FLIGHT).try_collect()).await
    }

    async fn send_whole(
        &self,
        mut extent: Extent,
        how: Sending,
        note: &impl Fn(Extent, Written),
    ) -> Result<()> {
        while !extent.range.is_empty() {
            let written = self.write_once(&extent, how).await?;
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
