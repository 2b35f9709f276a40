//! One session's back channel: its slots, and the calls on them (RFC 8881 §2.10.3.1, §20.9).

use std::sync::Arc;

use wirefs_proto::nfs4::callback::{
    self, CallbackCall, CallbackOperation, CallbackResultHead, CallbackSequenceResult,
};
use wirefs_proto::nfs4::{
    BackchannelArgs, CallbackSecurity, CompoundReply, List, SessionId, Status,
};
use wirefs_proto::rpc::{AuthSys, CallHeader, Credential, ReplyHeader};
use wirefs_proto::xdr::{self, Decoder, Encoder};

use crate::nfs4::limits::MAX_CALLBACK_SLOTS;

/// A connection on which the server may call its client.
pub trait CallbackPath: Send + Sync {
    fn connection(&self) -> u64;

    /// False if the message cannot be sent now.
    fn send(&self, message: Vec<u8>) -> bool;
}

/// The first of the credentials offered that the server can make.
enum Caller {
    Anonymous,
    Sys(AuthSys<'static>, Vec<u8>),
}

struct Slot<T> {
    /// That of the last call that the client accepted.
    sequence_id: u32,
    running: Option<(u32, T)>,
}

/// How a client answered a callback.
pub enum Outcome<'a> {
    /// The operation ran, and its results follow.
    Ran(Status, Decoder<'a>),
    /// It did not run, or its answer is lost.
    TryAgain,
    /// The two ends disagree about this channel.
    Broken,
}

/// `T` is what the caller remembers of a call.
pub struct BackChannel<T> {
    pub session: SessionId,
    /// Whether the client has ever offered a connection.
    pub was_bound: bool,
    path: Option<Arc<dyn CallbackPath>>,
    minor_version: u32,
    program: u32,
    caller: Option<Caller>,
    slots: Vec<Slot<T>>,
}

impl<T> BackChannel<T> {
    pub fn new(session: SessionId, minor_version: u32, slots: u32) -> Self {
        let slots =
            (0..slots.min(MAX_CALLBACK_SLOTS)).map(|_| Slot { sequence_id: 0, running: None });
        let (was_bound, path, slots) = (false, None, slots.collect());
        Self { session, was_bound, path, minor_version, program: 0, caller: None, slots }
    }

    pub fn configure(&mut self, args: &BackchannelArgs<'_>) {
        self.program = args.callback_program;
        self.caller = args.callback_security.iter().find_map(|security| match security {
            CallbackSecurity::None => Some(Caller::Anonymous),
            CallbackSecurity::Sys { identity: AuthSys { machine, uid, gid, groups } } => {
                Some(Caller::Sys(AuthSys { machine: b"", uid, gid, groups }, machine.to_vec()))
            }
            CallbackSecurity::Gss { .. } => None,
        });
    }

    pub fn connection(&self) -> Option<u64> {
        self.path.as_ref().map(|path| path.connection())
    }

    pub fn is_usable(&self) -> bool {
        self.path.is_some() && self.caller.is_some() && !self.slots.is_empty()
    }

    pub fn has_free_slot(&self) -> bool {
        self.is_usable() && self.slots.iter().any(|slot| slot.running.is_none())
    }

    /// Returns the calls that were under way on the old path. Each slot's next call has the number
    /// of its lost one, which the client either runs or recognises (§2.10.6.2).
    #[must_use]
    pub fn set_path(&mut self, path: Option<Arc<dyn CallbackPath>>) -> Vec<T> {
        self.was_bound |= path.is_some();
        if path.as_ref().map(|path| path.connection()) == self.connection() {
            return Vec::new();
        }
        self.path = path;
        self.slots.iter_mut().filter_map(|slot| Some(slot.running.take()?.1)).collect()
    }

    /// Gives `call` back if it cannot be sent now.
    pub fn send(&mut self, xid: u32, operation: &CallbackOperation<'_>, call: T) -> Result<(), T> {
        let free = self.slots.iter().position(|slot| slot.running.is_none());
        let (Some(index), Some(path), Some(caller)) = (free, &self.path, &self.caller) else {
            return Err(call);
        };
        let credential = match caller {
            Caller::Anonymous => Credential::None,
            Caller::Sys(identity, machine) => Credential::Sys(AuthSys { machine, ..*identity }),
        };
        let (version, procedure) = (callback::VERSION, callback::COMPOUND);
        let mut message = Vec::new();
        Encoder::new(&mut message)
            .put(&CallHeader { xid, program: self.program, version, procedure, credential })
            .put(&CallbackCall {
                tag: b"",
                minor_version: self.minor_version,
                ident: 0,
                operations: 2,
            })
            .put(&CallbackOperation::Sequence {
                session: self.session,
                sequence_id: self.slots[index].sequence_id.wrapping_add(1),
                slot: index as u32,
                highest_slot: self.slots.len() as u32 - 1,
                // Linux keeps no replies, and refuses a call that asks it to.
                cache_this: false,
                referring: List::EMPTY,
            })
            .put(operation);
        if !path.send(message) {
            return Err(call);
        }
        self.slots[index].running = Some((xid, call));
        Ok(())
    }

    /// Frees the slot that `reply` answers, if it is one of this channel's.
    pub fn finish<'a>(&mut self, reply: &'a [u8]) -> Option<(T, Outcome<'a>)> {
        let xid = wirefs_proto::rpc::xid(reply)?;
        let is_answered = |slot: &&mut Slot<T>| slot.running.as_ref().is_some_and(|it| it.0 == xid);
        let slot = self.slots.iter_mut().find(is_answered)?;
        let (_, call) = slot.running.take()?;
        Some((
            call,
            read_reply(Decoder::new(reply), &mut slot.sequence_id).unwrap_or(Outcome::Broken),
        ))
    }
}

fn read_reply<'a>(mut reply: Decoder<'a>, sequence_id: &mut u32) -> xdr::Result<Outcome<'a>> {
    if reply.get::<ReplyHeader>()?.outcome.is_err() {
        return Ok(Outcome::Broken);
    }
    reply.get::<CompoundReply<'_>>()?;
    let sequenced = reply.get::<CallbackResultHead>()?.status;
    if matches!(sequenced, Status::Ok | Status::RetryUncachedRep | Status::SeqFalseRetry) {
        *sequence_id = sequence_id.wrapping_add(1);
    }
    Ok(match sequenced {
        Status::Ok => {
            reply.get::<CallbackSequenceResult>()?;
            match reply.get::<CallbackResultHead>()?.status {
                Status::Delay | Status::RetryUncachedRep => Outcome::TryAgain,
                status => Outcome::Ran(status, reply),
            }
        }
        Status::SeqMisordered | Status::BadSlot => Outcome::Broken,
        _ => Outcome::TryAgain,
    })
}
