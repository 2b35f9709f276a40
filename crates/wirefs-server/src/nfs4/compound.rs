//! Runs the operations of a COMPOUND in turn, and goes on from the one that parked it
//! (RFC 8881 §16.2).

use std::ops::Range;
use std::time::Instant;

use wirefs_proto::nfs4::{
    Bitmap, CompoundCall, CompoundReply, Op, Operation, ResultHead, Stateid, Status,
};
use wirefs_proto::rpc::Refusal;
use wirefs_proto::xdr::{Decoder, Encode};
use wirefs_store::Handle;
use wirefs_sys::Patience;
use wirefs_transport::server::{Placement, Reply};

use super::Nfs4;
use super::caller::Caller;
use super::limits::MAX_TAG_BYTES;
use super::local::{Local, NearSession, Seen};
use super::namespace::Node;
use super::ops;
use super::state::clients::Sender;
use super::stop::{Result, Stop, fail};
use crate::request::{Request, Unanswered};
use crate::watch::Record;

const RESULT_HEAD_BYTES: usize = 8;
/// Enough for the result of any operation that changes something.
const CHANGE_RESULT_BYTES: usize = 80;

/// What a COMPOUND must know of its arrival, besides the request.
#[derive(Clone, Copy)]
pub(crate) struct Arrived {
    /// The size of the whole RPC message.
    pub message_bytes: usize,
    pub now: Instant,
}

/// The current or the saved file handle, and the stateid that goes with it (§16.2.3.1).
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub node: Node,
    pub stateid: Option<Stateid>,
}

/// The slot that a call runs in.
pub(super) struct Turn {
    pub session: NearSession,
    pub slot: u32,
    pub cache_this: bool,
}

#[derive(Default)]
pub(super) enum Sequencing {
    #[default]
    None,
    Running(Turn),
    /// A retry, whose whole reply came from the cache.
    Replayed,
    /// A retry whose reply was not kept.
    Forgotten,
}

/// All that a call keeps while it is parked.
#[derive(Default)]
pub(crate) struct Progress {
    /// Where the COMPOUND's status lies in the reply, and its count of results.
    pub(super) status_at: usize,
    count_at: usize,
    /// How many operations are done, and where the next lies in the arguments.
    pub(super) done: u32,
    next_at: usize,
    /// Whether it last parked as brief.
    parked_as: Option<bool>,
    pub(super) sequencing: Sequencing,
    pub(super) current: Option<Position>,
    pub(super) saved: Option<Position>,
    /// Where the reply's payload lies, counted from the status.
    pub(super) payload: Option<(Range<usize>, Placement)>,
    /// What the call has counted so far.
    record: Option<Record>,
}

impl Progress {
    /// Whether some of the COMPOUND has run, and its results so far are in the reply.
    pub fn has_begun(&self) -> bool {
        self.parked_as.is_some()
    }
}

impl Drop for Progress {
    /// An abandoned call frees its slot. A retry is told that the reply is lost.
    fn drop(&mut self) {
        if let Sequencing::Running(turn) = &self.sequencing
            && let Some(mut slot) = turn.session.slot(turn.slot)
        {
            slot.end(Instant::now());
        }
    }
}

pub(super) struct Compound<'a, 'r> {
    pub nfs4: &'a Nfs4,
    pub arrived: Arrived,
    pub header: CompoundCall<'a>,
    pub caller: Caller<'a, 'r>,
    pub seen: &'a mut Seen,
    pub reply: &'a mut Reply,
    pub progress: &'a mut Progress,
}

impl Nfs4 {
    /// Appends the results to `reply`, which holds the RPC header.
    pub fn serve(
        &self,
        Local { seen, junctions }: &mut Local,
        request: &mut Request<'_>,
        arrived: Arrived,
        reply: &mut Reply,
        progress: &mut Progress,
    ) -> std::result::Result<(), Unanswered> {
        let mut decoder = Decoder::new(request.arguments);
        let header: CompoundCall<'_> = decoder.get()?;
        if header.tag.len() > MAX_TAG_BYTES {
            return Err(Unanswered::Refused(Refusal::GarbageArguments));
        }
        if let Some(record) = progress.record {
            request.record = record;
        } else {
            (progress.status_at, progress.next_at) = (reply.head().len(), decoder.position());
            let head = CompoundReply { status: Status::Ok, tag: header.tag, results: 0 };
            progress.count_at = reply.encoder().put(&head).position() - 4;
        }
        let caller = Caller { request, junctions, view: None };
        let mut compound = Compound { nfs4: self, arrived, header, caller, seen, reply, progress };
        compound.run().map_err(|wait| {
            compound.progress.parked_as = Some(wait);
            compound.progress.record = Some(compound.caller.request.record);
            Unanswered::Park { brief: wait }
        })
    }
}

impl Compound<'_, '_> {
    fn run(&mut self) -> std::result::Result<(), bool> {
        let settings = &self.nfs4.settings;
        let mut status = match self.header.minor_version {
            1 if settings.v4_1 => Status::Ok,
            2 if settings.v4_2 => Status::Ok,
            _ => Status::MinorVersMismatch,
        };
        while status == Status::Ok && self.progress.done < self.header.operations {
            status = self.step()?;
            if let Sequencing::Replayed = self.progress.sequencing {
                return Ok(());
            }
        }
        let mut encoder = self.reply.encoder();
        encoder.patch(self.progress.status_at, status as u32);
        encoder.patch(self.progress.count_at, self.progress.done);
        self.end_turn();
        self.caller.request.record.failed = status != Status::Ok;
        self.caller.request.record.file = self.file().map_or(0, |file| file.fileid());
        Ok(())
    }

    /// Runs the next operation and appends its result, or else says what it waits for.
    fn step(&mut self) -> std::result::Result<Status, bool> {
        let mut decoder = Decoder::new(&self.caller.request.arguments[self.progress.next_at..]);
        let number = decoder.u32();
        let op = Op::in_minor_version(number.unwrap_or(0), self.header.minor_version);
        let operation = number.and_then(|_| Operation::decode_arguments(op, &mut decoder));
        let wait = match operation {
            Ok(Operation::Write(write)) => self.is_brief_write(&write).unwrap_or(false),
            _ => false,
        };
        let result_at = self.reply.head().len();
        self.put(&ResultHead { op, status: Status::Ok });

        // A worker of brief calls must not be kept waiting by the rest of one.
        let patience = self.caller.request.patience;
        if (self.progress.parked_as, wait) == (Some(true), false) && op != Op::Getattr {
            self.caller.request.patience = Patience::Inline;
        }
        let outcome = number.map_err(Stop::from).and_then(|_| {
            self.check_place(op)?;
            ops::execute(self, &operation?, &mut decoder)?;
            self.check_room(0)
        });
        self.caller.request.patience = patience;

        let status = match outcome {
            Ok(()) => Status::Ok,
            Err(Stop::Fail(status)) => self.put_failure(result_at, op, status),
            Err(Stop::Park) if !self.caller.request.may_suspend => {
                self.put_failure(result_at, op, Status::Delay)
            }
            Err(Stop::Park) => {
                self.truncate(result_at);
                return Err(wait);
            }
        };
        self.progress.done += 1;
        self.progress.next_at += decoder.position();
        let record = &mut self.caller.request.record;
        record.operation = ops::kind(op, record.operation);
        Ok(status)
    }

    /// Whether `op` may stand where it does (§2.10.6, §18.46.3).
    #[inline]
    fn check_place(&self, op: Op) -> Result {
        let (first, alone) = (self.progress.done == 0, self.header.operations == 1);
        match op {
            Op::Illegal => fail(Status::OpIllegal),
            _ if matches!(self.progress.sequencing, Sequencing::Forgotten) => {
                fail(Status::RetryUncachedRep)
            }
            Op::Sequence if first => Ok(()),
            Op::Sequence => fail(Status::SequencePos),
            Op::BindConnToSession if !alone => fail(Status::NotOnlyOp),
            _ if first && !ops::needs_no_session(op) => fail(Status::OpNotInSession),
            _ if first && !alone => fail(Status::NotOnlyOp),
            // Better not to make a change than to be unable to report it (§2.10.6.4).
            _ if ops::changes_something(op) => self.check_room(CHANGE_RESULT_BYTES),
            _ => Ok(()),
        }
    }

    /// Whether the session lets the reply grow by `more` bytes.
    #[inline]
    pub fn check_room(&self, more: usize) -> Result {
        let Sequencing::Running(turn) = &self.progress.sequencing else { return Ok(()) };
        Ok(turn.check_size(self.reply.wire_bytes() + more + self.next_head_bytes())?)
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
        let Sequencing::Running(turn) = &self.progress.sequencing else { return 0 };
        let used = self.reply.wire_bytes() + self.next_head_bytes() + later;
        turn.most_bytes().saturating_sub(used) & !3
    }

    fn put_failure(&mut self, result_at: usize, op: Op, status: Status) -> Status {
        if status == Status::Denied {
            // The lock in the way follows.
            self.reply.encoder().patch(result_at + 4, status as u32);
            return status;
        }
        self.truncate(result_at);
        self.put(&ResultHead { op, status });
        if op == Op::Setattr {
            self.put(&Bitmap::EMPTY);
        }
        if let (Status::Rofs, Ok(Node::Real(file))) = (status, self.node()) {
            self.caller.request.note_read_only(file.export());
        }
        status
    }

    fn truncate(&mut self, position: usize) {
        self.reply.truncate(position);
        if !self.reply.has_payload() {
            self.progress.payload = None;
        }
    }

    #[inline]
    pub fn put(&mut self, value: &impl Encode) {
        self.reply.encoder().put(value);
    }

    /// Tells the reply cache that `length` bytes are about to be attached to the reply.
    #[inline]
    pub fn note_payload(&mut self, length: usize, placement: Placement) {
        let start = self.reply.head().len() - self.progress.status_at;
        self.progress.payload.get_or_insert((start..start + length, placement));
    }

    pub fn sender(&self) -> Sender {
        let (address, minor_version) =
            (self.caller.request.peer.address, self.header.minor_version);
        Sender { uid: self.caller.uid(), address, minor_version, now: self.arrived.now }
    }

    #[inline]
    pub fn turn(&self) -> Result<&Turn> {
        match &self.progress.sequencing {
            Sequencing::Running(turn) => Ok(turn),
            _ => fail(Status::OpNotInSession),
        }
    }

    #[inline]
    pub fn client(&self) -> Result<u64> {
        self.turn().map(|turn| turn.session.client)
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
}

/// The store's handle at `position`, or `if_pseudo`.
#[inline]
pub(super) fn real(position: Option<Position>, if_pseudo: Status) -> Result<Handle> {
    match position.ok_or(Status::NoFileHandle)?.node {
        Node::Real(handle) => Ok(handle),
        Node::Pseudo(_) => fail(if_pseudo),
    }
}
