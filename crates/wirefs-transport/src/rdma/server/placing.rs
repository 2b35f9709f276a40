//! Sends a reply: inline, or through the chunks that its call offered (RFC 8166 §3.4.6, §3.5.3).

use wirefs_proto::rdma::{Chunk, Lists, Refusal, Segment, encode_header};
use wirefs_proto::xdr::Encoder;
use wirefs_sys::buffer::{Buffer, MAX_BUFFER_BYTES, Pool};
use wirefs_verbs::{Access, Release, Result};

use super::fetch::pieces;
use crate::rdma::link::Link;
use crate::server::{Attachment, Payload, Placement, Reply};

/// A buffer up to this long is not worth a wake-up to get back.
pub(super) const LAZY_BYTES: usize = 16 << 10;

/// A chunk that a call offered. The vector is kept from call to call.
#[derive(Default)]
struct Offered {
    is_present: bool,
    segments: Vec<Segment>,
}

impl Offered {
    fn set(&mut self, chunk: Option<Chunk<'_>>) {
        self.is_present = chunk.is_some();
        self.segments.clear();
        self.segments.extend(chunk.into_iter().flat_map(Chunk::segments));
    }

    fn get(&self) -> Option<&[Segment]> {
        self.is_present.then_some(&self.segments)
    }

    fn holds(&self, bytes: usize) -> bool {
        self.segments.iter().map(|segment| u64::from(segment.length)).sum::<u64>() >= bytes as u64
    }

    /// Writes `source` to the segments in order, and leaves in them the lengths written.
    /// Returns how many bytes will come back promptly.
    fn fill<L: Link>(&mut self, link: &mut L, source: Option<(Buffer, L::Registration)>) -> usize {
        let bytes = source.as_ref().map_or(0, |(buffer, _)| buffer.len());
        let mut left = bytes as u32;
        for segment in &mut self.segments {
            segment.length = segment.length.min(left);
            left -= segment.length;
        }
        let release = if bytes > LAZY_BYTES { Release::Promptly } else { Release::Lazily };
        if let Some((buffer, key)) = source {
            link.write(buffer, key, pieces(self.segments.iter().copied(), 0..bytes, 0), release);
        }
        if release == Release::Promptly { bytes } else { 0 }
    }
}

pub(super) enum Outcome {
    /// With buffers of this many bytes that will come back promptly.
    Sent(usize),
    NeedsMemory,
    Refused(Refusal),
}

/// What must be remembered of a call in order to answer it.
#[derive(Default)]
pub(super) struct Exchange {
    pub xid: u32,
    write: Offered,
    reply: Offered,
    /// The key that the reply withdraws.
    invalidated: Option<u32>,
}

impl Exchange {
    pub fn begin(&mut self, xid: u32, lists: Option<&Lists<Chunk<'_>>>, invalidates: bool) {
        self.xid = xid;
        self.invalidated = lists.filter(|_| invalidates).and_then(Lists::only_handle);
        self.write.set(lists.and_then(|lists| lists.write));
        self.reply.set(lists.and_then(|lists| lists.reply));
    }

    /// Unless the reply is sent, nothing changes. The link must be able to send.
    pub fn send<L: Link>(
        &mut self,
        link: &mut L,
        reply: &mut Reply,
        credits: u32,
        header: &mut Vec<u8>,
        pool: &Pool,
    ) -> Result<Outcome> {
        // A Write chunk is used even for one byte, and gets no padding (RFC 8166 §3.4.6.2).
        let (placed, stream) = split(reply, !self.write.segments.is_empty());
        let placed = placed.filter(|buffer| !buffer.is_empty());
        let stream_bytes = stream.iter().map(|part| part.len()).sum::<usize>();
        let room = link.sizes().send_bytes;
        // A reply that fits goes inline although a Reply chunk is offered (RFC 8166 §4.3.3).
        let is_inline = self.lists(true).header_bytes() + stream_bytes <= room;
        let fits_chunk = || {
            stream_bytes <= MAX_BUFFER_BYTES
                && self.reply.holds(stream_bytes.max(1))
                && self.lists(false).header_bytes() <= room
        };
        if !self.write.holds(placed.map_or(0, |data| data.len())) || !(is_inline || fits_chunk()) {
            return Ok(Outcome::Refused(Refusal::Chunks));
        }

        // This stands in for a head of its own size, and the link's send slots bound how many.
        let long = (!is_inline).then(|| crate::rdma::join(&stream, pool));
        let register = |buffer: &Buffer| link.register(buffer, 0..buffer.len(), Access::WriteFrom);
        let (data_key, long_key) =
            (placed.map(register).transpose()?, long.as_ref().map(register).transpose()?);
        if matches!((&data_key, &long_key), (Some(None), _) | (_, Some(None))) {
            return Ok(Outcome::NeedsMemory);
        }

        let data = data_key.flatten().and_then(|key| match reply.attachment.take()?.payload {
            Payload::Buffer(buffer) => Some((buffer, key)),
            Payload::Pages(_) => None,
        });
        let bytes =
            self.write.fill(link, data) + self.reply.fill(link, long.zip(long_key.flatten()));
        header.clear();
        encode_header(
            &mut Encoder::new(header),
            self.xid,
            credits,
            &self.lists(is_inline),
            is_inline,
        );
        let [a, b, c, d] = if is_inline { split(reply, false).1 } else { Default::default() };
        link.send_invalidating(&[header, a, b, c, d], self.invalidated);
        Ok(Outcome::Sent(bytes))
    }

    /// The Write chunk is echoed even when unused. Linux fails an inline reply with a Reply chunk.
    fn lists(&self, is_inline: bool) -> Lists<&[Segment]> {
        let reply = self.reply.get().filter(|_| !is_inline);
        Lists { call: None, data: None, write: self.write.get(), reply }
    }
}

/// The payload if it goes to a Write chunk, and the parts of the rest.
fn split(reply: &Reply, has_write_chunk: bool) -> (Option<&Buffer>, [&[u8]; 4]) {
    let whole_head = [&reply.head[..], &[], &[], &[]];
    // A reply for RDMA never takes pages of a file.
    let Some(Attachment { position, payload: Payload::Buffer(data), placement }) =
        &reply.attachment
    else {
        return (None, whole_head);
    };
    if has_write_chunk && *placement == Placement::Direct {
        return (Some(data), whole_head);
    }
    (None, crate::rdma::interleave(&reply.head, *position, data))
}
