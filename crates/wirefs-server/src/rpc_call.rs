//! The few calls that the server makes to rpcbind, lockd and statd.

use std::io;

use wirefs_proto::rpc::{CallHeader, Credential, ReplyHeader};
use wirefs_proto::xdr::{Decode, Decoder, Encode, Encoder};

pub(crate) const LAST_FRAGMENT: u32 = 1 << 31;

/// A call of a program, a version and a procedure, as it goes on a stream.
pub(crate) fn record([program, version, procedure]: [u32; 3], arguments: &impl Encode) -> Vec<u8> {
    let mut record = Vec::new();
    let mut encoder = Encoder::new(&mut record);
    let mark_at = encoder.reserve();
    encoder.put(&CallHeader { xid: 1, program, version, procedure, credential: Credential::None });
    encoder.put(arguments);
    encoder.patch(mark_at, (encoder.position() - 4) as u32 | LAST_FRAGMENT);
    record
}

pub(crate) fn results<'a, T: Decode<'a>>(reply: &'a [u8]) -> io::Result<T> {
    let mut decoder = Decoder::new(reply);
    decoder.get::<ReplyHeader>().map_err(io::Error::other)?.outcome.map_err(io::Error::other)?;
    decoder.get().map_err(io::Error::other)
}
