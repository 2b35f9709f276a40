//! What a caller gives to a connection, and what it gets back.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use wirefs_proto::xdr::{Decoder, padding};
use wirefs_sys::buffer::Buffer;

pub(crate) fn malformed_reply() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the server sent a malformed reply")
}

/// Bulk data of a call. It goes on the wire, with its padding, at `position` in the head.
#[derive(Clone, Debug)]
pub struct Data {
    /// Just past the data's length word.
    pub position: usize,
    pub buffer: Arc<Buffer>,
    pub range: Range<usize>,
}

impl Data {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

/// Where the bulk data of a reply goes.
#[derive(Debug)]
pub struct Sink {
    /// Its length is the most data that the call asks for.
    pub buffer: Buffer,
    /// Given a prefix of the whole RPC reply, finds the position just past the data's length word.
    pub locate: fn(&[u8]) -> Option<usize>,
}

impl Sink {
    /// Where the data lies in the reply that starts with `prefix`, if that can be seen.
    pub(crate) fn data_range(&self, prefix: &[u8]) -> io::Result<Option<Range<usize>>> {
        let Some(start) = (self.locate)(prefix) else { return Ok(None) };
        let length_word = start.checked_sub(4).and_then(|at| prefix.get(at..)).unwrap_or_default();
        let length =
            Decoder::new(length_word).count(self.buffer.len()).map_err(|_| malformed_reply())?;
        Ok(Some(start..start + length))
    }
}

#[derive(Debug)]
pub struct Request {
    /// The RPC call without its data. No two calls in flight on a connection may share an XID.
    pub head: Vec<u8>,
    pub data: Option<Data>,
    pub sink: Option<Sink>,
    /// The longest that the reply can be, without what goes to the sink.
    pub most_reply_bytes: usize,
}

#[derive(Debug)]
pub struct Response {
    /// The RPC reply. Where data went to the sink, only its length word is left here.
    pub head: Vec<u8>,
    /// The sink's buffer or one just like it, cut to the length of the data: 0 if there was none.
    pub data: Option<Buffer>,
}

impl Response {
    /// From a reply that still holds its data, which is copied to the sink.
    pub(super) fn copied_from(reply: &[u8], sink: Option<Sink>) -> io::Result<Self> {
        let range = sink.as_ref().map(|sink| sink.data_range(reply)).transpose()?.flatten();
        let range = range.unwrap_or(reply.len()..reply.len());
        let after = reply.get(range.end + padding(range.len())..).ok_or_else(malformed_reply)?;
        let data = sink.map(|Sink { mut buffer, .. }| {
            buffer.set_len(range.len());
            buffer.copy_from_slice(&reply[range.clone()]);
            buffer
        });
        Ok(Self { head: [&reply[..range.start], after].concat(), data })
    }
}

/// The connection ended before the reply came. The server may or may not have run the call.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Lost {
    pub cause: Arc<io::Error>,
    /// The sink's buffer, unless it was in the middle of being filled.
    pub sink: Option<Buffer>,
}

/// Takes an RPC call from the server, and returns the reply, of under 1,000 bytes. It must not wait.
pub type CallbackHandler = Arc<dyn Fn(&[u8]) -> Option<Vec<u8>> + Send + Sync>;
