//! SEQUENCE: taking a slot, and answering a retry from it (RFC 8881 §2.10.6, §18.46).

use std::sync::Arc;

use wirefs_proto::nfs4::{SequenceArgs, SequenceResult, Status};
use wirefs_proto::xdr::padding;
use wirefs_transport::server::Reply;

use crate::nfs4::compound::{Compound, Sequencing, SlotInUse};
use crate::nfs4::state::client::{Client, Standing};
use crate::nfs4::state::session::{Arrival, CachedReply, Fingerprint};
use crate::nfs4::stop::{Result, fail};

#[inline]
pub(super) fn sequence(c: &mut Compound<'_, '_>, args: &SequenceArgs) -> Result {
    let SequenceArgs { sequence_id, slot, cache_this, .. } = *args;
    let session = c.seen.session(&c.nfs4.state, args.session)?.clone();
    if session.client.standing() != Standing::Present {
        welcome_back(c, &session.client)?;
    }
    let (fore, operations) = (session.fore, c.header.operations);
    if operations > fore.max_operations {
        return fail(Status::TooManyOps);
    } else if c.call.message.len() > fore.max_request_bytes as usize {
        return fail(Status::ReqTooBig);
    }
    c.put(&SequenceResult {
        session: args.session,
        sequence_id,
        slot,
        highest_slot: fore.max_requests - 1,
        target_highest_slot: fore.max_requests - 1,
        status_flags: session.client.status_flags(),
    });
    let running = SlotInUse { session, slot, cache_this };
    running.check_size(c.reply.wire_bytes() + c.next_head_bytes())?;

    let mut slot = running.session.slot(slot).ok_or(Status::BadSlot)?;
    let protection = (c.caller.request.protection.flavor, c.call.peer.security);
    let request = Fingerprint { uid: c.caller.uid(), protection, operations, cache_this };
    c.progress.sequencing = match slot.begin(sequence_id, request, c.now())? {
        Arrival::New => {
            drop(slot);
            Sequencing::Running(running)
        }
        Arrival::Retry if slot.reply.bytes.is_empty() => Sequencing::Forgotten,
        Arrival::Retry => {
            c.reply.truncate(c.progress.status_at);
            replay(&slot.reply, c.reply);
            Sequencing::Replayed
        }
    };
    Ok(())
}

/// A client whose lease ran out goes on as before, unless another has needed its state (§8.4.3).
#[cold]
fn welcome_back(c: &mut Compound<'_, '_>, client: &Arc<Client>) -> Result {
    let (nfs4, now, locked) = (c.nfs4, c.now(), client.holdings().locked_files());
    if let Some(first) = locked.first() {
        c.caller.request.export = first.handle.export().0;
        c.caller.need_worker()?;
    }
    let _alone = client.returning.lock();
    if client.change_standing(Standing::Absent, Standing::Returning) {
        let mut files = locked.iter().map(|file| file.id);
        let kept =
            files.all(|id| nfs4.mirrors.with(nfs4.files(), id, now, |it| it.restore(client.id)));
        let standing = if kept { Standing::Present } else { Standing::Expired };
        client.change_standing(Standing::Returning, standing);
        if !kept {
            nfs4.state.common.remind(client.id, now);
        }
    }
    if client.standing() == Standing::Expired { fail(Status::BadSession) } else { Ok(()) }
}

/// Keeps the finished reply if the client asked for that, and frees the slot.
#[inline]
pub fn free_slot(c: &mut Compound<'_, '_>) {
    if let Sequencing::Running(running) = std::mem::take(&mut c.progress.sequencing)
        && let Some(mut slot) = running.session.slot(running.slot)
    {
        if running.cache_this {
            c.reply.copy_from(c.progress.status_at, &mut slot.reply.bytes);
            slot.reply.payload = c.progress.payload.take();
        }
        slot.end(c.now());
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
