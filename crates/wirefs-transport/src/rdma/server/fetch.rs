//! Puts a call back together from its Send and its Read chunks (RFC 8166 §3.4.5).

use std::ops::Range;

use wirefs_proto::rdma::{Chunk, Lists, Segment};
use wirefs_proto::xdr::padding;
use wirefs_sys::buffer::PAGE_BYTES;
use wirefs_verbs::{Piece, Remote};

use crate::MAX_MESSAGE_BYTES;

/// The RDMA operations that move bytes `within` a chunk to or from `offset` in a buffer.
pub(super) fn pieces(
    segments: impl Iterator<Item = Segment>,
    within: Range<usize>,
    offset: usize,
) -> impl Iterator<Item = Piece> {
    let mut end = 0;
    segments.filter_map(move |segment| {
        let start = end;
        end += segment.length as usize;
        let (from, to) = (start.max(within.start), end.min(within.end));
        (from < to).then(|| {
            // The offset means something only to the peer's device.
            let address = segment.offset.wrapping_add((from - start) as u64);
            let remote = Remote { key: segment.handle, address };
            Piece { offset: offset + from - within.start, length: (to - from) as u32, remote }
        })
    })
}

/// Where the parts of a call go in its buffer. The stream is the call without its bulk data.
pub(super) struct Layout {
    stream_bytes: usize,
    /// Where in the stream the data belongs.
    position: usize,
    /// Where the data goes, which is at the start of a page.
    data: Range<usize>,
}

impl Layout {
    /// `None` if the call is empty or too long.
    pub fn new(lists: &Lists<Chunk<'_>>, inline: Option<&[u8]>) -> Option<Self> {
        let stream_bytes = inline.map(|rpc| rpc.len() as u64).or(lists.call.map(Chunk::bytes))?;
        let (position, data_bytes) =
            lists.data.map_or((0, 0), |(position, chunk)| (position as usize, chunk.bytes()));
        // The chunk may or may not include the data's padding (RFC 8166 §3.4.5.2).
        let length = stream_bytes + data_bytes.next_multiple_of(4);
        (1..=MAX_MESSAGE_BYTES as u64).contains(&length).then(|| {
            let start = position.next_multiple_of(PAGE_BYTES);
            Self {
                stream_bytes: stream_bytes as usize,
                position,
                data: start..start + data_bytes as usize,
            }
        })
    }

    /// Where the whole call lies in the buffer, which ends with it.
    pub fn message(&self) -> Range<usize> {
        self.data.start - self.position..self.tail() + self.stream_bytes - self.position
    }

    /// Writes all that the RDMA Reads will not.
    pub fn fill(&self, buffer: &mut [u8], inline: Option<&[u8]>) {
        buffer[self.data.end..self.tail()].fill(0);
        if let Some((before, after)) = inline.map(|rpc| rpc.split_at(self.position)) {
            buffer[self.message().start..self.data.start].copy_from_slice(before);
            buffer[self.tail()..].copy_from_slice(after);
        }
    }

    pub fn reads(&self, lists: &Lists<Chunk<'_>>) -> impl Iterator<Item = Piece> {
        let stream = lists.call.into_iter().flat_map(Chunk::segments);
        let data = lists.data.into_iter().flat_map(|(_, chunk)| chunk.segments());
        pieces(stream.clone(), 0..self.position, self.message().start)
            .chain(pieces(data, 0..self.data.len(), self.data.start))
            .chain(pieces(stream, self.position..self.stream_bytes, self.tail()))
    }

    /// Where the stream goes on after the data and its padding.
    fn tail(&self) -> usize {
        self.data.end + padding(self.data.len())
    }
}
