//! Sending a COMPOUND in a session, and what each way of failing calls for (RFC 8881 §2.10.6).

use std::sync::Arc;

use wirefs_proto::nfs4::{
    self, CompoundCall, CompoundReply, Op, Operation, ResultHead, SequenceArgs, SequenceResult,
    Status,
};
use wirefs_proto::xdr::{Decode, Decoder, Encode, Encoder};

use super::Nfs4;
use super::session::{CACHED_REPLY_BYTES, Session};
use super::slots::Held;
use crate::error::decode;
use crate::rpc::{Backoff, Call, Procedure, Reply, Rpc};
use crate::{Error, Result};

pub(super) const COMPOUND: Procedure = Procedure::nfs(nfs4::VERSION, nfs4::COMPOUND);

pub(super) struct Compound<'a> {
    pub minor_version: u32,
    pub sequence: Option<SequenceArgs>,
    pub operations: &'a [Operation<'a>],
}

impl Encode for Compound<'_> {
    fn encode(&self, encoder: &mut Encoder<'_>) {
        let operations = self.operations.len() as u32 + u32::from(self.sequence.is_some());
        encoder.put(&CompoundCall { tag: b"", minor_version: self.minor_version, operations });
        if let Some(sequence) = self.sequence {
            encoder.put(&Operation::Sequence(sequence));
        }
        for operation in self.operations {
            encoder.put(operation);
        }
    }
}

/// The results of a COMPOUND, without that of its SEQUENCE.
pub(super) struct Results {
    reply: Reply,
    status: Status,
    in_sequence: bool,
}

impl Results {
    pub fn new(mut reply: Reply) -> Result<Self> {
        let mut decoder = reply.decoder();
        let CompoundReply { status, results, .. } = decode(&mut decoder)?;
        let mut past_sequence = decoder.clone();
        let in_sequence = results > 0
            && decode::<ResultHead>(&mut past_sequence)?
                == ResultHead { op: Op::Sequence, status: Status::Ok };
        if in_sequence {
            decode::<SequenceResult>(&mut past_sequence)?;
        }
        let read = if in_sequence { past_sequence.position() } else { decoder.position() };
        reply.advance(read);
        Ok(Self { reply, status, in_sequence })
    }

    pub fn check(self) -> Result<Self> {
        if self.status == Status::Ok { Ok(self) } else { Err(Error::from_status(self.status)) }
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader(self.reply.decoder())
    }

    /// The result of `op`, when no operation before it has one.
    pub fn get<'a, T: Decode<'a>>(&'a self, op: Op) -> Result<T> {
        self.reader().next(op)
    }
}

pub(super) struct Reader<'a>(pub Decoder<'a>);

impl<'a> Reader<'a> {
    /// The result of `op`, past those of the operations that only set a handle.
    pub fn next<T: Decode<'a>>(&mut self, op: Op) -> Result<T> {
        while let ResultHead { op: found, status: Status::Ok } = decode(&mut self.0)? {
            match found {
                _ if found == op => return decode(&mut self.0),
                Op::PutFh | Op::PutRootFh | Op::Lookup | Op::LookupParent => {}
                _ => break,
            }
        }
        Err(Error::malformed())
    }
}

/// Whether running `operation` twice differs from running it once.
fn needs_cache(operation: &Operation<'_>) -> bool {
    use Op::{Close, Create, Link, Open, Remove, Rename, Setattr};
    matches!(operation.op(), Close | Create | Link | Open | Remove | Rename | Setattr)
}

/// The session or its client ID is gone, or the two ends disagree about a slot.
pub(super) fn needs_new_session(status: Status) -> bool {
    use Status::{BadHighSlot, BadSession, BadSlot, DeadSession, SeqMisordered, StaleClientid};
    matches!(
        status,
        BadSession | DeadSession | StaleClientid | SeqMisordered | BadSlot | BadHighSlot
    )
}

impl Session {
    /// Runs `operations` in this session, and tries again for as long as the server says "later".
    pub(super) async fn run(
        &self,
        rpc: &Rpc,
        operations: &[Operation<'_>],
        call: &mut Call,
    ) -> Result<Results> {
        let mut backoff = Backoff::default();
        loop {
            let mut slot = self.slots.take().await;
            if slot.is_in_doubt() {
                // A lone SEQUENCE uses the id up, whether or not the abandoned call arrived.
                let mut probe = Call::expecting(CACHED_REPLY_BYTES);
                Box::pin(self.exchange(rpc, &mut slot, &[], &mut probe)).await?;
            }
            // Within one exchange the server's reply cache sees to it that the call runs once.
            let may_have_run = call.resent;
            let results = self.exchange(rpc, &mut slot, operations, call).await?;
            drop(slot);
            match results.status {
                Status::Ok => return Ok(results),
                Status::RetryUncachedRep
                | Status::SeqFalseRetry
                | Status::Delay
                | Status::Grace
                    if !backoff.is_spent() =>
                {
                    backoff.pause().await;
                }
                status => return Err(Error::from_status(status).resent(may_have_run)),
            }
        }
    }

    /// Returns once the slot's sequence id is used up.
    async fn exchange(
        &self,
        rpc: &Rpc,
        slot: &mut Held<'_>,
        operations: &[Operation<'_>],
        call: &mut Call,
    ) -> Result<Results> {
        let sequence = Some(SequenceArgs {
            session: self.id,
            sequence_id: slot.begin(),
            slot: slot.id(),
            // Naming a lower one would let the server retire slots that this table still hands out.
            highest_slot: self.slots.count() - 1,
            cache_this: operations.iter().any(needs_cache),
        });
        let compound =
            Compound { minor_version: self.introduction.minor_version, sequence, operations };
        let mut backoff = Backoff::default();
        loop {
            let results = Results::new(rpc.call(COMPOUND, &compound, call).await?)?;
            match results.status {
                _ if results.in_sequence => {}
                Status::RetryUncachedRep | Status::SeqFalseRetry => {}
                Status::Ok => return Err(Error::malformed()),
                // An earlier copy of the call is still running.
                Status::Delay if !backoff.is_spent() => {
                    backoff.pause().await;
                    continue;
                }
                Status::Expired => return Err(Error::from_status(Status::StaleClientid)),
                status => return Err(Error::from_status(status)),
            }
            slot.advance();
            return Ok(results);
        }
    }
}

impl Nfs4 {
    /// Runs `operations`, in a new session if the server has lost the current one.
    pub(super) async fn run_with(
        self: &Arc<Self>,
        operations: &[Operation<'_>],
        call: &mut Call,
    ) -> Result<Results> {
        let mut backoff = Backoff::default();
        loop {
            let session = self.session();
            match session.run(&self.rpc, operations, call).await {
                Err(error) if error.status().is_some_and(needs_new_session) => {
                    if backoff.is_spent() {
                        return Err(error);
                    }
                    self.recover(session).await?;
                    backoff.pause().await;
                }
                outcome => return outcome,
            }
        }
    }

    /// Boxed, since only READ and WRITE are worth the room in a caller's future.
    pub(super) async fn run(self: &Arc<Self>, operations: &[Operation<'_>]) -> Result<Results> {
        Box::pin(self.run_with(operations, &mut Call::new())).await
    }
}
