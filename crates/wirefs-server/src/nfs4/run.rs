//! Runs the operations of a COMPOUND in turn, and goes on from the one that suspended it
//! (RFC 8881 §16.2).

use std::sync::Arc;

use wirefs_proto::nfs4::{Bitmap, CompoundCall, CompoundReply, Op, Operation, ResultHead, Status};
use wirefs_proto::rpc::Refusal;
use wirefs_proto::xdr::Decoder;
use wirefs_sys::Patience;
use wirefs_transport::server::{Call, Reply};

use super::caller::Caller;
use super::compound::{Compound, Progress, Sequencing};
use super::limits::MAX_TAG_BYTES;
use super::local::Local;
use super::namespace::Node;
use super::ops;
use super::service::{Nfs4, Role};
use super::stop::{Result, Stop, fail};
use crate::request::{Request, Unanswered};

/// Enough for the result of any operation that changes something.
const CHANGE_RESULT_BYTES: usize = 128;

/// Appends the results to `reply`, which holds the RPC header.
pub(crate) fn serve(
    nfs4: &Arc<Nfs4>,
    Local { seen, junctions }: &mut Local,
    request: &mut Request<'_>,
    call: &Call<'_>,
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
    let mut c = Compound { nfs4, call, header, caller, seen, reply, progress };
    run(&mut c).ok_or_else(|| {
        c.progress.record = Some(c.caller.request.record);
        Unanswered::Park { brief: c.progress.is_brief }
    })
}

/// `None` if the call is to be suspended, as for the next.
fn run(c: &mut Compound<'_, '_>) -> Option<()> {
    let settings = &c.nfs4.settings;
    let mut status = match c.header.minor_version {
        1 if settings.v4_1 => Status::Ok,
        2 if settings.v4_2 => Status::Ok,
        _ => Status::MinorVersMismatch,
    };
    while status == Status::Ok && c.progress.done < c.header.operations {
        status = step(c)?;
        if let Sequencing::Replayed = c.progress.sequencing {
            return Some(());
        }
    }
    let mut encoder = c.reply.encoder();
    encoder.patch(c.progress.status_at, status as u32);
    encoder.patch(c.progress.count_at, c.progress.done);
    ops::free_slot(c);
    c.caller.request.record.failed = !matches!(status, Status::Ok | Status::LayoutUnavailable);
    c.caller.request.record.file = c.file().map_or(0, |file| file.fileid());
    Some(())
}

/// Runs the next operation and appends its result.
fn step(c: &mut Compound<'_, '_>) -> Option<Status> {
    let mut decoder = Decoder::new(&c.caller.request.arguments[c.progress.next_at..]);
    let number = decoder.u32();
    let op = Op::in_minor_version(number.unwrap_or(0), c.header.minor_version);
    let operation = number.and_then(|_| Operation::decode_arguments(op, &mut decoder));
    c.caller.request.protection.is_waived = asks_nothing_of_security(op, decoder.rest());
    let is_brief = match operation {
        Ok(Operation::Write(write)) => ops::is_brief_write(c, &write).unwrap_or(false),
        _ => false,
    };
    let result_at = c.reply.head().len();
    c.put(&ResultHead { op, status: Status::Ok });

    // A worker of brief calls must not be kept waiting by the rest of one.
    let patience = c.caller.request.patience;
    if c.progress.is_brief && !is_brief && op != Op::Getattr {
        c.caller.request.patience = Patience::Inline;
    }
    let outcome = number.map_err(Stop::from).and_then(|_| {
        check_order(c, op)?;
        ops::execute(c, &operation?, &mut decoder)?;
        c.check_room(0)
    });
    c.caller.request.patience = patience;

    let status = match outcome {
        Ok(()) => Status::Ok,
        Err(Stop::Fail(status)) => put_failure(c, result_at, op, status),
        Err(Stop::Park) if !c.caller.request.may_suspend => {
            put_failure(c, result_at, op, Status::Delay)
        }
        Err(Stop::Park) => {
            truncate(c, result_at);
            c.progress.is_brief = is_brief;
            return None;
        }
    };
    (c.progress.underway, c.caller.request.waiting.wait) = (None, None);
    c.progress.done += 1;
    c.progress.next_at += decoder.position();
    let record = &mut c.caller.request.record;
    record.operation = ops::kind(op, record.operation);
    Some(status)
}

/// A client must be able to ask which flavour it needs. And where a look-up follows a handle, that
/// is the one to be refused (§2.6.3.1.1).
#[inline]
fn asks_nothing_of_security(op: Op, rest: &[u8]) -> bool {
    let next = || Op::in_minor_version(Decoder::new(rest).u32().unwrap_or(0), 1);
    match op {
        Op::PutFh | Op::PutRootFh | Op::PutPubFh => {
            matches!(next(), Op::Secinfo | Op::SecinfoNoName | Op::Lookup)
        }
        _ => op == Op::SecinfoNoName,
    }
}

/// Whether `op` may stand where it does (§2.10.6, §18.46.3).
#[inline]
fn check_order(c: &Compound<'_, '_>, op: Op) -> Result {
    let (first, alone) = (c.progress.done == 0, c.header.operations == 1);
    match op {
        Op::Illegal => fail(Status::OpIllegal),
        _ if matches!(c.progress.sequencing, Sequencing::Forgotten) => {
            fail(Status::RetryUncachedRep)
        }
        Op::Sequence if first => Ok(()),
        Op::Sequence => fail(Status::SequencePos),
        Op::BindConnToSession if !alone => fail(Status::NotOnlyOp),
        _ if first && !ops::needs_no_session(op) => fail(Status::OpNotInSession),
        _ if first && !alone => fail(Status::NotOnlyOp),
        _ if matches!(c.nfs4.role, Role::Data(_)) && !ops::is_for_data_server(op) => {
            fail(Status::NotSupp)
        }
        // Better not to make a change than to be unable to report it (§2.10.6.4).
        _ if ops::changes_something(op) => c.check_room(CHANGE_RESULT_BYTES),
        _ => Ok(()),
    }
}

fn put_failure(c: &mut Compound<'_, '_>, result_at: usize, op: Op, status: Status) -> Status {
    if status == Status::Denied || (op, status) == (Op::GetDeviceInfo, Status::TooSmall) {
        // The lock in the way follows, or the size that is needed.
        c.reply.encoder().patch(result_at + 4, status as u32);
        return status;
    }
    truncate(c, result_at);
    // Linux sleeps for 15 s if a data server says DELAY. This sends it to the metadata server.
    let is_data = matches!(c.nfs4.role, Role::Data(_))
        && matches!(op, Op::PutFh | Op::Read | Op::Write | Op::Commit);
    let status = if is_data && status == Status::Delay { Status::PnfsNoLayout } else { status };
    c.put(&ResultHead { op, status });
    if op == Op::Setattr {
        c.put(&Bitmap::EMPTY);
    } else if status == Status::LayoutTryLater {
        c.put(&false);
    }
    if let (Status::Rofs, Ok(Node::Real(file))) = (status, c.node()) {
        c.caller.request.note_read_only(file.export());
    }
    status
}

fn truncate(c: &mut Compound<'_, '_>, position: usize) {
    c.reply.truncate(position);
    if !c.reply.has_payload() {
        c.progress.payload = None;
    }
}
