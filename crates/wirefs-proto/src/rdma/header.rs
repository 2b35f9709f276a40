//! The transport header that starts every Send (RFC 8166 §4).

use super::{Chunk, Lists, Segment};
use crate::xdr::{self, Decoder, Encoder};

const VERSION: u32 = 1;
/// Four fixed words and three empty lists.
pub(super) const LEAST_BYTES: usize = 28;

const RDMA_MSG: u32 = 0;
const RDMA_NOMSG: u32 = 1;
const RDMA_DONE: u32 = 3;
const RDMA_ERROR: u32 = 4;
const ERR_VERS: u32 = 1;
const ERR_CHUNK: u32 = 2;

/// What a responder sends in place of a reply (RFC 8166 §4.5).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the version of RPC-over-RDMA is not supported")]
    Version,
    #[error("the chunk lists are malformed, or too small for the reply")]
    Chunks,
}

/// Why a message has no [`Header`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unusable {
    /// It gets no answer.
    Discard,
    Refuse {
        xid: u32,
        refusal: Refusal,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    /// `inline` is the RPC message less any chunk of data, or `None` if a chunk holds that too.
    Message {
        lists: Lists<Chunk<'a>>,
        inline: Option<&'a [u8]>,
    },
    Refused(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    pub xid: u32,
    /// Asked for in a call, and granted in a reply.
    pub credits: u32,
    pub body: Body<'a>,
}

impl<'a> Header<'a> {
    /// Checks all that can be checked without knowing whether `message` is a call or a reply.
    #[inline]
    pub fn decode(message: &'a [u8]) -> Result<Self, Unusable> {
        let mut decoder = Decoder::new(message);
        let mut word = || decoder.u32().or(Err(Unusable::Discard));
        let (xid, version, credits, kind) = (word()?, word()?, word()?, word()?);
        let refuse = |refusal| Unusable::Refuse { xid, refusal };
        let body = match kind {
            // An error is shorter than other headers, and is never answered with another.
            RDMA_ERROR => Body::Refused(match word()? {
                ERR_VERS => Refusal::Version,
                _ => Refusal::Chunks,
            }),
            _ if message.len() < LEAST_BYTES => return Err(Unusable::Discard),
            _ if version != VERSION => return Err(refuse(Refusal::Version)),
            // RFC 8166 §4.6.2.
            RDMA_DONE => return Err(Unusable::Discard),
            _ => decode_message(decoder, xid, kind).or(Err(refuse(Refusal::Chunks)))?,
        };
        Ok(Self { xid, credits, body })
    }
}

fn decode_message(mut decoder: Decoder<'_>, xid: u32, kind: u32) -> xdr::Result<Body<'_>> {
    let lists = Lists::decode(&mut decoder)?;
    let (inline, stream_bytes) = match kind {
        // The two XIDs must match (RFC 8166 §4.5.2).
        RDMA_MSG if lists.call.is_none() && decoder.clone().u32() == Ok(xid) => {
            (Some(decoder.rest()), decoder.rest().len() as u64)
        }
        RDMA_NOMSG if lists.call.or(lists.reply).is_some() => {
            (None, lists.call.map_or(0, Chunk::bytes))
        }
        _ => return Err(xdr::Error::BadValue),
    };
    if lists.data.is_some_and(|(position, _)| u64::from(position) > stream_bytes) {
        return Err(xdr::Error::BadValue);
    }
    Ok(Body::Message { lists, inline })
}

/// Encodes a header. `is_inline` says that the RPC message follows it in the Send.
#[inline]
pub fn encode_header(
    encoder: &mut Encoder<'_>,
    xid: u32,
    credits: u32,
    lists: &Lists<&[Segment]>,
    is_inline: bool,
) {
    encoder.u32(xid).u32(VERSION).u32(credits).u32(if is_inline { RDMA_MSG } else { RDMA_NOMSG });
    lists.encode(encoder);
}

pub fn encode_refusal(encoder: &mut Encoder<'_>, xid: u32, credits: u32, refusal: Refusal) {
    encoder.u32(xid).u32(VERSION).u32(credits).u32(RDMA_ERROR);
    match refusal {
        Refusal::Version => encoder.u32(ERR_VERS).u32(VERSION).u32(VERSION),
        Refusal::Chunks => encoder.u32(ERR_CHUNK),
    };
}
