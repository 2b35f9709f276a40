//! A reply under construction: an XDR head, and at most one payload that stays out of line.
//!
//! A call also asks here for what its payload needs of the loop: a buffer, or a transfer.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use wirefs_proto::xdr::{Encoder, padding};
use wirefs_sys::buffer::{Buffer, MAX_PAYLOAD_BYTES, Pool};
use wirefs_sys::ring::FileTransfer;

use super::pipes::{Pipe, Pipes};
use crate::Transport;

/// Room up to this size is never waited for: the limits on calls bound it.
const SMALL_ROOM_BYTES: usize = 8 << 10;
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
    Pages(Pipe),
}

/// Pages of a file that are ready to be attached.
pub struct Pages(Pipe);

pub(crate) struct Attachment {
    /// Where in the head the payload and its padding belong.
    pub position: usize,
    pub payload: Payload,
    pub placement: Placement,
}

/// What the call has asked for in its present run.
pub(super) enum Need {
    Room(usize),
    /// The range lies in the room for a read, and in the call's message for a write.
    Transfer {
        plan: Box<dyn FileTransfer>,
        range: Range<usize>,
    },
}

pub(super) struct Transferred {
    pub plan: Box<dyn FileTransfer>,
    pub result: io::Result<usize>,
}

pub struct Reply {
    pub(crate) head: Vec<u8>,
    pub(crate) attachment: Option<Attachment>,
    /// The buffer for the next payload, which stays while the call is suspended.
    pub(super) room: Option<Buffer>,
    pub(super) need: Option<Need>,
    pub(super) transferred: Option<Transferred>,
    /// Whether its bytes go to a socket as they are.
    pub(super) may_splice: bool,
    pub(super) pool: Pool,
    pub(super) pipes: Option<Arc<Pipes>>,
    pub(super) has_ring: bool,
    forbids_transfers: bool,
    /// The addresses of the call's message in its present run.
    message: Range<usize>,
}

impl Reply {
    pub fn new(pool: Pool, transport: Transport) -> Self {
        let head = Vec::with_capacity(USUAL_HEAD_BYTES);
        let (attachment, room, need, transferred, pipes, has_ring, message) = Default::default();
        Self {
            head,
            attachment,
            room,
            need,
            transferred,
            may_splice: transport == Transport::Tcp,
            pool,
            pipes,
            has_ring,
            forbids_transfers: false,
            message,
        }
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
                Payload::Pages(pipe) => pipe.length,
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

    /// Page-aligned room for `length` bytes of payload, or for the most that one can have. It
    /// overdraws the budget, so bulk data takes [`try_room`](Self::try_room).
    #[inline]
    pub fn room(&mut self, length: usize) -> &mut [u8] {
        let length = length.min(MAX_PAYLOAD_BYTES);
        self.room.take_if(|room| room.len() < length);
        &mut self.room.get_or_insert_with(|| self.pool.take_anyway(length))[..length]
    }

    /// `None` if the client's share is spent. If the call then suspends for a worker, it runs again
    /// when the room is there.
    #[inline]
    pub fn try_room(&mut self, length: usize) -> Option<&mut [u8]> {
        let length = length.min(MAX_PAYLOAD_BYTES);
        // A call that waited while it held a payload might wait for its own.
        let may_wait = length > SMALL_ROOM_BYTES && !self.has_payload();
        if may_wait && self.room.as_ref().is_none_or(|room| room.len() < length) {
            self.room = self.pool.take(length);
            if self.room.is_none() {
                self.need = Some(Need::Room(length));
                return None;
            }
        }
        Some(self.room(length))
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

    /// Whether [`pages_of`](Self::pages_of) is worth trying.
    #[inline]
    pub fn takes_pages(&self) -> bool {
        self.may_splice && !self.has_payload() && self.transferred.is_none()
    }

    /// For a reply that has to be read again, to be signed or encrypted.
    pub fn forbid_pages(&mut self) {
        self.may_splice = false;
    }

    /// Puts `bytes` in the place of a `range` of the head that lies before any payload.
    pub fn replace(&mut self, range: Range<usize>, bytes: &[u8]) {
        if let Some(attached) = &mut self.attachment {
            attached.position = attached.position + bytes.len() - range.len();
        }
        self.head.splice(range, bytes.iter().copied());
    }

    /// Holds on to a range that is resident in the page cache. `None` if it has to be copied.
    pub fn pages_of(&self, file: BorrowedFd<'_>, offset: u64, length: usize) -> Option<Pages> {
        let pipes = self.pipes.as_ref().filter(|_| self.takes_pages())?;
        pipes.fill(file, offset, length).map(Pages)
    }

    /// Like [`attach_room`](Self::attach_room), for the last pages that this reply gave.
    pub fn attach_pages(&mut self, pages: Pages) {
        self.room = None;
        self.attach(Payload::Pages(pages.0), Placement::InStream);
    }

    fn attach(&mut self, payload: Payload, placement: Placement) {
        self.attachment = Some(Attachment { position: self.head.len(), payload, placement });
    }

    /// Whether the loop can run a transfer. If not, a worker has to read or write.
    #[inline]
    pub fn takes_transfers(&self) -> bool {
        self.has_ring && !self.forbids_transfers
    }

    /// For the rest of this run of the call.
    pub fn forbid_transfers(&mut self) {
        self.forbids_transfers = true;
    }

    /// The large buffers that this client's calls hold on this loop.
    #[inline]
    pub fn client_bytes(&self) -> usize {
        self.pool.granted_bytes()
    }

    /// Asks for a read into the first `length` bytes of the room. If the call then suspends for a
    /// worker, it runs again with the [result](Self::take_transferred), or else on that worker.
    pub fn ask_to_read(&mut self, plan: impl FileTransfer, length: usize) {
        let range = 0..self.room(length).len();
        self.need = Some(Need::Transfer { plan: Box::new(plan), range });
    }

    /// The same for a write of `data`, which lies in the call's message.
    pub fn ask_to_write(&mut self, plan: impl FileTransfer, data: &[u8]) {
        let (start, message) = (data.as_ptr().addr(), &self.message);
        if message.start <= start && start + data.len() <= message.end {
            let range = start - message.start..start - message.start + data.len();
            self.need = Some(Need::Transfer { plan: Box::new(plan), range });
        }
    }

    /// The plan of a transfer that has ended, and how many bytes it moved.
    #[inline]
    pub fn take_transferred<P: FileTransfer>(&mut self) -> Option<(P, io::Result<usize>)> {
        let Transferred { plan, result } = self.transferred.take()?;
        let plan: Box<dyn Any> = plan;
        Some((*plan.downcast().ok()?, result))
    }

    /// Appends the reply as it goes on the wire, from `position` in the head on, to `copy`.
    /// Returns false, and appends nothing, if that would include pages of a file.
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

    #[inline]
    pub(super) fn begin_run(&mut self, message: &[u8]) {
        (self.need, self.forbids_transfers) = (None, false);
        self.message = message.as_ptr().addr()..message.as_ptr().addr() + message.len();
    }

    /// The room that it has or waits for.
    pub(super) fn room_bytes(&self) -> usize {
        match self.need {
            Some(Need::Room(bytes)) => bytes,
            _ => self.room.as_ref().map_or(0, Buffer::capacity),
        }
    }

    pub(super) fn clear(&mut self) {
        self.head.clear();
        self.head.shrink_to(KEPT_HEAD_BYTES);
        (self.attachment, self.room, self.need, self.transferred) = (None, None, None, None);
    }
}
