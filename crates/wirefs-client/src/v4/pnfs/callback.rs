//! Answering the metadata server on the session's back channel (RFC 8881 §2.10.3.1, §20).

use wirefs_proto::nfs4::callback::{
    self, CallbackCall, CallbackOperation, CallbackResultHead, CallbackSequenceResult, Recalled,
};
use wirefs_proto::nfs4::{CompoundReply, FILES_LAYOUT, SessionId, Status};
use wirefs_proto::rpc::{BadCall, CallHeader, Refusal, ReplyHeader};
use wirefs_proto::xdr::{self, Decoder, Encoder};

use crate::v4::session::{BACK_CHANNEL, CALLBACK_PROGRAM};

const SEQUENCE: u32 = 11;
const ILLEGAL: u32 = 10044;

/// The back channel's one slot.
pub(super) struct BackChannel {
    session: SessionId,
    sequence_id: u32,
    /// The results of the call with that id, for a retry.
    last_results: Vec<u8>,
}

impl BackChannel {
    pub fn new(session: SessionId) -> Self {
        Self { session, sequence_id: 0, last_results: Vec::new() }
    }

    /// The RPC reply to `message`. `recall` gives the status of a CB_LAYOUTRECALL.
    pub fn answer(
        &mut self,
        message: &[u8],
        recall: impl Fn(Recalled<'_>) -> Status,
    ) -> Option<Vec<u8>> {
        let mut decoder = Decoder::new(message);
        let (xid, outcome) = match CallHeader::decode(&mut decoder) {
            Err(BadCall::Garbled) => return None,
            Err(BadCall::Refused { xid, refusal }) => (xid, Err(refusal)),
            Ok(CallHeader { xid, program: CALLBACK_PROGRAM, procedure, .. }) => match procedure {
                0 => (xid, Ok(Vec::new())),
                callback::COMPOUND => (xid, self.compound(decoder, recall).map_err(Refusal::from)),
                _ => (xid, Err(Refusal::Procedure)),
            },
            Ok(CallHeader { xid, .. }) => (xid, Err(Refusal::Program)),
        };
        let mut reply = Vec::new();
        let header = ReplyHeader { xid, outcome: outcome.as_ref().map(drop).map_err(|it| *it) };
        Encoder::new(&mut reply).put(&header).bytes(&outcome.unwrap_or_default());
        Some(reply)
    }

    fn compound(
        &mut self,
        mut decoder: Decoder<'_>,
        recall: impl Fn(Recalled<'_>) -> Status,
    ) -> xdr::Result<Vec<u8>> {
        let CallbackCall { tag, operations, .. } = decoder.get()?;
        let (mut encoded, mut status, mut results, mut is_new) = (Vec::new(), Status::Ok, 0, false);
        while results < operations && status == Status::Ok {
            let (op, mut sequence) = (decoder.clone().u32().unwrap_or(ILLEGAL), None);
            status = match decoder.get() {
                _ if results == BACK_CHANNEL.max_operations => Status::TooManyOps,
                _ if results == 0 && op != SEQUENCE => Status::OpNotInSession,
                _ if results > 0 && op == SEQUENCE => Status::SequencePos,
                Ok(CallbackOperation::Sequence { session, sequence_id, slot, .. }) => {
                    match sequence_id.wrapping_sub(self.sequence_id) {
                        _ if session != self.session => Status::BadSession,
                        _ if slot != 0 => Status::BadSlot,
                        0 if !self.last_results.is_empty() => return Ok(self.last_results.clone()),
                        1 => {
                            (self.sequence_id, sequence, is_new) =
                                (sequence_id, Some(sequence_id), true);
                            Status::Ok
                        }
                        _ => Status::SeqMisordered,
                    }
                }
                Ok(CallbackOperation::LayoutRecall { layout_type, recalled, .. }) => {
                    if layout_type == FILES_LAYOUT {
                        recall(recalled)
                    } else {
                        Status::NoMatchingLayout
                    }
                }
                // We hold no delegation.
                Ok(CallbackOperation::Recall { .. } | CallbackOperation::Getattr { .. }) => {
                    Status::BadHandle
                }
                Ok(_) => Status::Ok,
                Err(_) if op == SEQUENCE => Status::BadXdr,
                Err(_) => Status::NotSupp,
            };
            results += 1;
            let mut encoder = Encoder::new(&mut encoded);
            encoder.put(&CallbackResultHead { op, status });
            if let Some(sequence_id) = sequence {
                let (session, slot, highest_slot, target_highest_slot) = (self.session, 0, 0, 0);
                encoder.put(&CallbackSequenceResult {
                    session,
                    sequence_id,
                    slot,
                    highest_slot,
                    target_highest_slot,
                });
            }
        }
        // The reply must fit an RDMA Send, however long a tag the server chose.
        let (mut reply, tag) = (Vec::new(), if tag.len() <= 256 { tag } else { b"" });
        Encoder::new(&mut reply).put(&CompoundReply { status, tag, results }).bytes(&encoded);
        if is_new {
            self.last_results.clone_from(&reply);
        }
        Ok(reply)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use wirefs_proto::nfs4::{IoMode, List};
    use wirefs_proto::rpc::Credential;

    use super::*;

    fn recall(session: SessionId, sequence_id: u32) -> Vec<u8> {
        let (program, credential, mut call) = (CALLBACK_PROGRAM, Credential::None, Vec::new());
        let (slot, highest_slot, cache_this, referring) = (0, 0, false, List::EMPTY);
        let (layout_type, mode, recalled) = (FILES_LAYOUT, IoMode::Any, Recalled::All);
        Encoder::new(&mut call)
            .put(&CallHeader { xid: 7, program, version: 1, procedure: 1, credential })
            .put(&CallbackCall { tag: b"", minor_version: 1, ident: 0, operations: 2 })
            .put(&CallbackOperation::Sequence {
                session,
                sequence_id,
                slot,
                highest_slot,
                cache_this,
                referring,
            })
            .put(&CallbackOperation::LayoutRecall { layout_type, mode, changed: true, recalled });
        call
    }

    #[test]
    fn a_recall_runs_once_and_only_in_its_turn() {
        let (mut channel, recalls) = (BackChannel::new([1; 16]), Cell::new(0));
        let mut status = |message: &[u8]| {
            let reply = channel.answer(message, |_| {
                recalls.set(recalls.get() + 1);
                Status::Delay
            })?;
            Decoder::new(reply.get(ReplyHeader::SUCCESS_BYTES..)?).get::<Status>().ok()
        };
        assert_eq!(status(&recall([2; 16], 1)), Some(Status::BadSession));
        assert_eq!(status(&recall([1; 16], 2)), Some(Status::SeqMisordered));
        let call = recall([1; 16], 1);
        assert_eq!([status(&call), status(&call)], [Some(Status::Delay); 2]);
        let next = recall([1; 16], 2);
        (0..next.len()).for_each(|len| assert_ne!(status(&next[..len]), Some(Status::Delay)));
        assert_eq!(recalls.get(), 1);
    }
}
