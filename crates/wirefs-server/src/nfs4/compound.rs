//! A COMPOUND as its operations see it: the current file, the slot, and the reply so far
//! (RFC 8881 §16.2).

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wirefs_proto::nfs4::{Bitmap, ChangeInfo, CompoundCall, Stateid, Status};
use wirefs_proto::xdr::Encode;
use wirefs_store::{Error, Handle, Kind};
use wirefs_transport::server::{Call, Placement, Reply, Signal};

use super::caller::Caller;
use super::data_handle::Grant;
use super::local::{NearSession, Seen};
use super::namespace::Node;
use super::service::Nfs4;
use super::state::account::Account;
use super::state::callbacks::AttributeQuery;
use super::state::client::{Client, Sender};
use super::state::issued::Target;
use super::stop::{Result, Stop, fail};
use crate::file_state::{Conflict, Tally};
use crate::watch::Record;

const RESULT_HEAD_BYTES: usize = 8;

/// The current or the saved file handle, and the stateid that goes with it (§16.2.3.1).
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub node: Node,
    pub stateid: Option<Stateid>,
}

/// The slot that a call runs in.
pub(super) struct SlotInUse {
    pub session: NearSession,
    pub slot: u32,
    pub cache_this: bool,
}

impl SlotInUse {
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

#[derive(Default)]
pub(super) enum Sequencing {
    #[default]
    None,
    Running(SlotInUse),
    /// A retry, whose whole reply came from the cache.
    Replayed,
    /// A retry whose reply was not kept.
    Forgotten,
}

/// The file that an OPEN names.
#[derive(Clone, Copy)]
pub(super) struct Claimed {
    pub file: Handle,
    pub directory: ChangeInfo,
    pub created: bool,
    pub truncate: bool,
    pub attributes_set: Bitmap,
}

/// What the operation under way must not do again if it is suspended.
pub(super) enum Underway {
    Created(Claimed),
    Asked(Arc<AttributeQuery>),
}

/// All that a call keeps while it is suspended.
#[derive(Default)]
pub(crate) struct Progress {
    /// Where the COMPOUND's status lies in the reply, and its count of results.
    pub(super) status_at: usize,
    pub(super) count_at: usize,
    /// How many operations are done, and where the next lies in the arguments.
    pub(super) done: u32,
    pub(super) next_at: usize,
    /// Whether it was last suspended for a brief turn on a worker.
    pub(super) is_brief: bool,
    pub(super) sequencing: Sequencing,
    pub(super) current: Option<Position>,
    pub(super) saved: Option<Position>,
    /// At a data server: what came with the current handle.
    pub(super) grant: Option<Grant>,
    pub(super) underway: Option<Box<Underway>>,
    /// Counts it among its session's calls that wait for another client.
    waiting: Option<Tally>,
    /// Where the reply's payload lies, counted from the status.
    pub(super) payload: Option<(Range<usize>, Placement)>,
    /// What the call had counted when it was last suspended.
    pub(super) record: Option<Record>,
}

impl Progress {
    /// Whether some of the COMPOUND has run, and its results so far are in the reply.
    pub fn has_begun(&self) -> bool {
        self.record.is_some()
    }
}

impl Drop for Progress {
    /// An abandoned call frees its slot. A retry is told that the reply is lost.
    fn drop(&mut self) {
        if let Sequencing::Running(running) = &self.sequencing
            && let Some(mut slot) = running.session.slot(running.slot)
        {
            slot.end(Instant::now());
        }
    }
}

pub(super) struct Compound<'a, 'r> {
    pub nfs4: &'a Arc<Nfs4>,
    pub call: &'a Call<'a>,
    pub header: CompoundCall<'a>,
    pub caller: Caller<'a, 'r>,
    pub seen: &'a mut Seen,
    pub reply: &'a mut Reply,
    pub progress: &'a mut Progress,
}

impl Compound<'_, '_> {
    /// Whether the session lets the reply grow by `more` bytes.
    #[inline]
    pub fn check_room(&self, more: usize) -> Result {
        let Sequencing::Running(running) = &self.progress.sequencing else { return Ok(()) };
        Ok(running.check_size(self.reply.wire_bytes() + more + self.next_head_bytes())?)
    }

    /// The room that the next operation, if there is one, needs in order to fail.
    #[inline]
    pub fn next_head_bytes(&self) -> usize {
        if self.is_last() { 0 } else { RESULT_HEAD_BYTES }
    }

    #[inline]
    pub fn is_last(&self) -> bool {
        self.progress.done + 1 == self.header.operations
    }

    /// How many more bytes the session lets the reply have, if `later` must fit after them.
    pub fn room(&self, later: usize) -> usize {
        let Sequencing::Running(running) = &self.progress.sequencing else { return 0 };
        let used = self.reply.wire_bytes() + self.next_head_bytes() + later;
        running.most_bytes().saturating_sub(used) & !3
    }

    #[inline]
    pub fn put(&mut self, value: &impl Encode) {
        self.reply.encoder().put(value);
    }

    /// Appends `stateid` as a result, and makes it the current one.
    pub fn put_stateid(&mut self, stateid: Stateid) {
        self.put(&stateid);
        if let Some(current) = &mut self.progress.current {
            current.stateid = Some(stateid);
        }
    }

    /// Tells the reply cache that `length` bytes are about to be attached to the reply.
    #[inline]
    pub fn note_payload(&mut self, length: usize, placement: Placement) {
        let start = self.reply.head().len() - self.progress.status_at;
        self.progress.payload.get_or_insert((start..start + length, placement));
    }

    #[inline]
    pub fn now(&self) -> Instant {
        self.caller.request.waiting.now
    }

    pub fn sender(&self) -> Sender {
        let (address, minor_version) =
            (self.caller.request.peer.address, self.header.minor_version);
        Sender { uid: self.caller.uid(), address, minor_version, now: self.now() }
    }

    #[inline]
    pub fn slot(&self) -> Result<&SlotInUse> {
        match &self.progress.sequencing {
            Sequencing::Running(running) => Ok(running),
            _ => fail(Status::OpNotInSession),
        }
    }

    #[inline]
    pub fn client(&self) -> Result<&Arc<Client>> {
        self.slot().map(|running| &running.session.client)
    }

    pub fn account(&self) -> Result<Account<'_>> {
        Ok(self.nfs4.state.account(self.client()?, self.now()))
    }

    #[inline]
    pub fn node(&self) -> Result<Node> {
        Ok(self.progress.current.ok_or(Status::NoFileHandle)?.node)
    }

    #[inline]
    pub fn move_to(&mut self, node: Node) {
        self.progress.current = Some(Position { node, stateid: None });
    }

    /// The current handle, for an operation on a regular file.
    #[inline]
    pub fn file(&self) -> Result<Handle> {
        real(self.progress.current, Status::IsDir)
    }

    /// The current handle, for an operation that changes it or its entries.
    pub fn target(&self) -> Result<Handle> {
        real(self.progress.current, Status::Rofs)
    }

    pub fn identify(&mut self, handle: Handle) -> Result<Target> {
        Ok(Target { handle, id: self.caller.on(&handle)?.file_id(&handle)? })
    }

    /// For what could take a file from a client that has yet to reclaim its open (§8.4.2.1).
    #[inline]
    pub fn check_no_reclaim_pending(&self) -> Result {
        if self.nfs4.state.in_grace() { fail(Status::Grace) } else { Ok(()) }
    }

    /// Suspends the call for up to `limit`, or else has the client try later. Half of a session's
    /// slots stay free for the calls that others wait for.
    pub fn await_signal(&mut self, signal: Signal, limit: Duration) -> Stop {
        if self.progress.waiting.is_none() {
            let Ok(SlotInUse { session, .. }) = self.slot() else { return Status::Delay.into() };
            let counted = session.waiting_calls.clone();
            if counted.clones() > session.fore.max_requests as usize / 2 {
                return Status::Delay.into();
            }
            self.progress.waiting = Some(counted);
        }
        self.caller.request.waiting.for_signal(signal, limit).into()
    }

    /// Waits for a conflict that will pass, and fails on one that will not.
    pub fn stop_at(&mut self, conflict: Conflict<Status>) -> Stop {
        match conflict {
            Conflict::Passing(signal) => {
                self.await_signal(signal, self.caller.request.waiting.limit())
            }
            Conflict::Lasting(status) => status.into(),
        }
    }
}

/// The store's handle at `position`, or `if_pseudo`.
#[inline]
pub(super) fn real(position: Option<Position>, if_pseudo: Status) -> Result<Handle> {
    match position.ok_or(Status::NoFileHandle)?.node {
        Node::Real(handle) => Ok(handle),
        Node::Pseudo(_) => fail(if_pseudo),
    }
}

#[inline]
pub(super) fn regular(position: Option<Position>) -> Result<Handle> {
    let file = real(position, Status::IsDir)?;
    if file.kind() == Kind::Regular { Ok(file) } else { Err(Error::NotRegular(file.kind()).into()) }
}
