//! A reply under construction: an XDR head, and at most one payload that stays out of line.

use std::os::fd::AsFd;
use std::sync::Arc;

use wirefs_proto::xdr::{Encoder, padding};
use wirefs_sys::buffer::{Buffer, MAX_PAYLOAD_BYTES, Pool};

use crate::Transport;

/// What a read is cut to while the budget is spent. A short read is legal, and starves nobody.
const SHORT_ROOM_BYTES: usize = 8 << 10;
/// A head that grew past this gives its memory back when it has been sent.
const KEPT_HEAD_BYTES: usize = 8 << 10;
const USUAL_HEAD_BYTES: usize = 512;

/// Whether a payload may travel in an RDMA Write chunk (RFC 8267 §4, §6.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// READ data and READLINK text.
    Direct,
    /// Anything else, such as READ_PLUS data.
    InStream,
}

pub(crate) enum Payload {
    Buffer(Buffer),
    File { file: Arc<dyn AsFd + Send + Sync>, offset: u64, length: usize },
}

pub(crate) struct Attachment {
    /// Where in the head the payload and its padding belong.
    pub position: usize,
    pub payload: Payload,
    pub placement: Placement,
}

pub struct Reply {
    pub(crate) head: Vec<u8>,
    pub(crate) attachment: Option<Attachment>,
    /// The buffer behind `room`. RDMA puts a registered one here before the call runs.
    pub(crate) room: Option<Buffer>,
    pub(crate) transport: Transport,
    pool: Pool,
}

impl Reply {
    pub fn new(pool: Pool, transport: Transport) -> Self {
        let head = Vec::with_capacity(USUAL_HEAD_BYTES);
        Self { head, attachment: None, room: None, transport, pool }
    }

    /// Appends to the head. Use [`truncate`](Self::truncate) to take back an attached payload.
    #[inline]
    pub fn encoder(&mut self) -> Encoder<'_> {
        Encoder::new(&mut self.head)
    }

    #[inline]
    pub fn head(&self) -> &[u8] {
        &self.head
    }

    /// The length of the whole reply, with its payload and padding.
    #[inline]
    pub fn wire_bytes(&self) -> usize {
        let payload_bytes =
            self.attachment.as_ref().map_or(0, |attached| match &attached.payload {
                Payload::Buffer(buffer) => buffer.len(),
                Payload::File { length, .. } => *length,
            });
        self.head.len() + payload_bytes + padding(payload_bytes)
    }

    #[inline]
    pub fn has_payload(&self) -> bool {
        self.attachment.is_some()
    }

    /// Takes back the head from `position` on, and a payload that lies past it.
    pub fn truncate(&mut self, position: usize) {
        self.head.truncate(position);
        self.attachment.take_if(|attached| attached.position > position);
    }

    /// Page-aligned room for up to `length` bytes of payload; less when memory is short.
    #[inline]
    pub fn room(&mut self, length: usize) -> &mut [u8] {
        let length = length.min(MAX_PAYLOAD_BYTES);
        if self.transport == Transport::Tcp {
            self.room.take_if(|room| room.len() < length);
        }
        let room = self.room.get_or_insert_with(|| {
            let short = || self.pool.take_anyway(length.min(SHORT_ROOM_BYTES));
            self.pool.take(length).unwrap_or_else(short)
        });
        let length = length.min(room.len());
        &mut room[..length]
    }

    /// Puts the first `length` bytes of the room, and their padding, at the end of the reply.
    /// The caller has encoded their length word. Only the first payload avoids a copy.
    #[inline]
    pub fn attach_room(&mut self, length: usize, placement: Placement) {
        let Some(mut buffer) = self.room.take() else { return };
        buffer.set_len(length);
        if self.has_payload() {
            self.encoder().bytes(&buffer);
        } else {
            self.attach(Payload::Buffer(buffer), placement);
        }
    }

    /// Whether [`attach_file`](Self::attach_file) may be used.
    #[inline]
    pub fn takes_file(&self) -> bool {
        self.transport == Transport::Tcp && !self.has_payload()
    }

    /// Like [`attach_room`](Self::attach_room), for a range that is resident in the page cache.
    pub fn attach_file(&mut self, file: Arc<dyn AsFd + Send + Sync>, offset: u64, length: usize) {
        assert!(self.takes_file());
        self.attach(Payload::File { file, offset, length }, Placement::InStream);
    }

    fn attach(&mut self, payload: Payload, placement: Placement) {
        self.attachment = Some(Attachment { position: self.head.len(), payload, placement });
    }

    /// Appends the reply as it goes on the wire, from `position` in the head on, to `copy`.
    /// Returns false, and appends nothing, if that would include a file range.
    pub fn copy_from(&self, position: usize, copy: &mut Vec<u8>) -> bool {
        match self.attachment.as_ref().filter(|attached| attached.position > position) {
            None => copy.extend_from_slice(&self.head[position..]),
            Some(Attachment { position: at, payload: Payload::Buffer(buffer), .. }) => {
                copy.extend_from_slice(&self.head[position..*at]);
                Encoder::new(copy).bytes(buffer);
                copy.extend_from_slice(&self.head[*at..]);
            }
            Some(_) => return false,
        }
        true
    }

    pub(super) fn clear(&mut self) {
        self.head.clear();
        self.head.shrink_to(KEPT_HEAD_BYTES);
        (self.attachment, self.room) = (None, None);
    }
}
