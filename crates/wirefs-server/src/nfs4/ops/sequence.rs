//! SEQUENCE: taking a slot, and answering a retry from it (RFC 8881 §2.10.6, §18.46).

use wirefs_proto::nfs4::{SequenceArgs, SequenceResult, Status};
use wirefs_proto::xdr::padding;
use wirefs_transport::server::Reply;

use crate::nfs4::compound::{Compound, Sequencing, Turn};
use crate::nfs4::state::session::{Arrival, CachedReply, Fingerprint};
use crate::nfs4::stop::{Result, fail};

impl Turn {
    /// The size of the largest reply that the session allows.
    #[inline]
    pub fn most_bytes(&self) -> usize {
        let fore = &self.session.fore;
        let cached = if self.cache_this { fore.max_cached_response_bytes } else { u32::MAX };
        fore.max_response_bytes.min(cached) as usize
    }

    /// Whether the session allows a reply of this size.
    #[inline]
    pub fn check_size(&self, reply_bytes: usize) -> std::result::Result<(), Status> {
        if reply_bytes > self.session.fore.max_response_bytes as usize {
            Err(Status::RepTooBig)
        } else if reply_bytes > self.most_bytes() {
            Err(Status::RepTooBigToCache)
        } else {
            Ok(())
        }
    }
}

impl Compound<'_, '_> {
    #[inline]
    pub(super) fn sequence(&mut self, args: &SequenceArgs) -> Result {
        let SequenceArgs { sequence_id, slot, cache_this, .. } = *args;
        let session = self.seen.session(self.nfs4, args.session)?.clone();
        let (fore, operations) = (session.fore, self.header.operations);
        if operations > fore.max_operations {
            return fail(Status::TooManyOps);
        } else if self.arrived.message_bytes > fore.max_request_bytes as usize {
            return fail(Status::ReqTooBig);
        }
        self.put(&SequenceResult {
            session: args.session,
            sequence_id,
            slot,
            highest_slot: fore.max_requests - 1,
            target_highest_slot: fore.max_requests - 1,
            status_flags: 0,
        });
        let turn = Turn { session, slot, cache_this };
        turn.check_size(self.reply.wire_bytes() + self.next_head_bytes())?;

        let mut slot = turn.session.slot(slot).ok_or(Status::BadSlot)?;
        let request = Fingerprint { uid: self.caller.uid(), operations, cache_this };
        self.progress.sequencing = match slot.begin(sequence_id, request, self.arrived.now)? {
            Arrival::New => {
                drop(slot);
                Sequencing::Running(turn)
            }
            Arrival::Retry if slot.reply.bytes.is_empty() => Sequencing::Forgotten,
            Arrival::Retry => {
                self.reply.truncate(self.progress.status_at);
                replay(&slot.reply, self.reply);
                Sequencing::Replayed
            }
        };
        Ok(())
    }

    /// Keeps the finished reply if the client asked for that, and frees the slot.
    #[inline]
    pub fn end_turn(&mut self) {
        if let Sequencing::Running(turn) = std::mem::take(&mut self.progress.sequencing)
            && let Some(mut slot) = turn.session.slot(turn.slot)
        {
            if turn.cache_this {
                self.reply.copy_from(self.progress.status_at, &mut slot.reply.bytes);
                slot.reply.payload = self.progress.payload.take();
            }
            slot.end(self.arrived.now);
        }
    }
}

fn replay(cached: &CachedReply, reply: &mut Reply) {
    let mut rest = &cached.bytes[..];
    if let Some((range, placement)) = cached.payload.clone()
        && let room = reply.room(range.len())
        && room.len() == range.len()
    {
        room.copy_from_slice(&rest[range.clone()]);
        reply.encoder().bytes(&rest[..range.start]);
        reply.attach_room(range.len(), placement);
        rest = &rest[range.end + padding(range.len())..];
    }
    reply.encoder().bytes(rest);
}
