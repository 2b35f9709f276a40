//! Chunk lists (RFC 8166 §4.3), as far as NFS uses them (RFC 8267 §6.4.2).

use crate::xdr::{Decoder, Encoder, Error, Result, padding};
use crate::xdr_struct;

/// Segments in one chunk. RFC 8267 asks for 16, and Linux sends at most 17.
pub const MAX_SEGMENTS: usize = 64;

const SEGMENT_BYTES: usize = 16;
/// In the Read list, each segment follows a discriminator and a position.
const READ_ENTRY_BYTES: usize = 8 + SEGMENT_BYTES;

xdr_struct! {
    /// A registered range of the requester's memory.
    pub struct Segment {
        pub handle: u32,
        pub length: u32,
        pub offset: u64,
    }
}

/// Segments that have been checked, and still lie in their message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk<'a> {
    entries: &'a [u8],
    entry_bytes: usize,
}

impl<'a> Chunk<'a> {
    #[inline]
    pub fn segments(self) -> impl Iterator<Item = Segment> + Clone + 'a {
        let entries = self.entries.chunks_exact(self.entry_bytes);
        entries.filter_map(|entry| Decoder::new(entry.last_chunk::<SEGMENT_BYTES>()?).get().ok())
    }

    /// The sum of the segments' lengths.
    #[inline]
    pub fn bytes(self) -> u64 {
        self.segments().map(|segment| u64::from(segment.length)).sum()
    }

    fn decode_array(decoder: &mut Decoder<'a>) -> Result<Option<Self>> {
        if !decoder.bool()? {
            return Ok(None);
        }
        let count = decoder.count(MAX_SEGMENTS)?;
        let entries = decoder.bytes(count * SEGMENT_BYTES)?;
        Ok(Some(Self { entries, entry_bytes: SEGMENT_BYTES }))
    }

    /// Takes the run of Read list entries that have `position`.
    fn decode_run(decoder: &mut Decoder<'a>, position: u32) -> Result<Option<Self>> {
        let mut count = 0;
        let mut ahead = decoder.clone();
        while ahead.bool()? && ahead.u32()? == position {
            ahead.bytes(SEGMENT_BYTES)?;
            count += 1;
        }
        if count > MAX_SEGMENTS {
            return Err(Error::TooLong);
        }
        let entries = decoder.bytes(count * READ_ENTRY_BYTES)?;
        Ok((count > 0).then_some(Self { entries, entry_bytes: READ_ENTRY_BYTES }))
    }
}

/// The chunks of one message: [`Chunk`]s when decoded, and slices of segments to be encoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lists<C> {
    /// The position-zero Read chunk, which holds a call that is too long to send.
    pub call: Option<C>,
    /// The Read chunk of bulk data, and where in the RPC message that belongs.
    pub data: Option<(u32, C)>,
    /// The Write chunk, for the bulk data of the reply.
    pub write: Option<C>,
    /// The Reply chunk, for a reply that is too long to send.
    pub reply: Option<C>,
}

impl<'a> Lists<Chunk<'a>> {
    /// The key of all the segments, if they share one. Among several, one may outlive the call, as
    /// that of Linux's padding segment does, and nothing says which (RFC 8797 §3.2).
    #[inline]
    pub fn only_handle(&self) -> Option<u32> {
        let chunks = [self.call, self.data.map(|(_, chunk)| chunk), self.write, self.reply];
        let mut segments = chunks.into_iter().flatten().flat_map(Chunk::segments);
        let first = segments.next()?.handle;
        segments.all(|segment| segment.handle == first).then_some(first)
    }

    pub(super) fn decode(decoder: &mut Decoder<'a>) -> Result<Self> {
        let call = Chunk::decode_run(decoder, 0)?;
        let data = match decoder.clone().get::<Option<u32>>()? {
            None => None,
            // Positions are XDR positions (RFC 8166 §3.4.5).
            Some(position) if padding(position as usize) != 0 => return Err(Error::BadValue),
            Some(position) => Chunk::decode_run(decoder, position)?.map(|chunk| (position, chunk)),
        };
        let end_list = |decoder: &mut Decoder<'_>| match decoder.bool()? {
            true => Err(Error::TooLong),
            false => Ok(()),
        };
        end_list(decoder)?;
        let write = Chunk::decode_array(decoder)?;
        if write.is_some() {
            end_list(decoder)?;
        }
        Ok(Self { call, data, write, reply: Chunk::decode_array(decoder)? })
    }
}

impl Lists<&[Segment]> {
    /// The length of a transport header with these lists.
    #[inline]
    pub fn header_bytes(&self) -> usize {
        let reads = self.reads().map(|(_, segments)| segments.len()).sum::<usize>();
        let array = |chunk: Option<&[Segment]>, words: usize| {
            chunk.map_or(0, |segments| 4 * words + segments.len() * SEGMENT_BYTES)
        };
        super::header::LEAST_BYTES
            + reads * READ_ENTRY_BYTES
            + array(self.write, 2)
            + array(self.reply, 1)
    }

    fn reads(&self) -> impl Iterator<Item = (u32, &[Segment])> {
        self.call.map(|segments| (0, segments)).into_iter().chain(self.data)
    }

    pub(super) fn encode(&self, encoder: &mut Encoder<'_>) {
        for (position, segments) in self.reads() {
            for segment in segments {
                encoder.bool(true).u32(position).put(segment);
            }
        }
        encoder.bool(false);
        encode_array(self.write, encoder);
        if self.write.is_some() {
            encoder.bool(false);
        }
        encode_array(self.reply, encoder);
    }
}

fn encode_array(chunk: Option<&[Segment]>, encoder: &mut Encoder<'_>) {
    encoder.bool(chunk.is_some());
    if let Some(segments) = chunk {
        encoder.u32(segments.len() as u32);
        for segment in segments {
            encoder.put(segment);
        }
    }
}
