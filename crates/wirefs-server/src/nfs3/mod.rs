//! The NFSv3 front end (RFC 1813): each procedure is one or two calls of the store.

mod acls;
mod convert;
mod data;
mod listing;
mod metadata;
mod names;
mod recalls;
mod replies;

use std::time::{Duration, Instant};

use wirefs_proto::nfs3::{self, Procedure, Status};
use wirefs_proto::nfsacl;
use wirefs_proto::rpc::Refusal;
use wirefs_proto::xdr::{self, Decode, Decoder};
use wirefs_store::{Context, Handle};
use wirefs_transport::server::{Reply, Signal};

use crate::config::Entry;
use crate::recalls::Delayed;
use crate::request::{Request, Unanswered};
use crate::watch::Operation;
use replies::{FirstRun, Key, Replies, Seen};

/// How long a resent call waits for its first copy to end. After that the client has to resend.
const DUPLICATE_WAIT_LIMIT: Duration = Duration::from_secs(300);
const COMPARED_WRITE_BYTES: usize = 256;

/// Why a procedure did not succeed.
enum Stop {
    Status(Status),
    Park { brief: bool },
    Garbage,
}

impl From<xdr::Error> for Stop {
    fn from(_: xdr::Error) -> Self {
        Self::Garbage
    }
}

type Done = Result<(), Stop>;

/// How a procedure is run.
struct Plan {
    run: fn(&mut Request<'_>, &mut Reply) -> Done,
    operation: Operation,
    /// How many sets of attributes follow a failed status. They are optional, and left out.
    failure_attributes: usize,
    /// Whether running it twice would give a wrong answer, or undo a later call.
    is_once_only: bool,
}

fn plan(procedure: Procedure) -> Plan {
    use Operation as O;
    let plan = |run, operation, failure_attributes, is_once_only| Plan {
        run,
        operation,
        failure_attributes,
        is_once_only,
    };
    match procedure {
        Procedure::Null => plan(|_, _| Ok(()), O::Other, 0, false),
        Procedure::Getattr => plan(metadata::getattr, O::Getattr, 0, false),
        Procedure::Setattr => plan(metadata::setattr, O::Setattr, 2, true),
        Procedure::Lookup => plan(names::lookup, O::Lookup, 1, false),
        Procedure::Access => plan(metadata::access, O::Access, 1, false),
        Procedure::Readlink => plan(data::readlink, O::Other, 1, false),
        Procedure::Read => plan(data::read, O::Read, 1, false),
        Procedure::Write => plan(data::write, O::Write, 2, true),
        Procedure::Create => plan(names::create, O::Create, 2, true),
        Procedure::Mkdir => plan(names::mkdir, O::Create, 2, true),
        Procedure::Symlink => plan(names::symlink, O::Create, 2, true),
        Procedure::Mknod => plan(names::mknod, O::Create, 2, true),
        Procedure::Remove => plan(names::remove, O::Remove, 2, true),
        Procedure::Rmdir => plan(names::rmdir, O::Remove, 2, true),
        Procedure::Rename => plan(names::rename, O::Rename, 4, true),
        Procedure::Link => plan(names::link, O::Create, 3, true),
        Procedure::Readdir => plan(listing::readdir, O::Readdir, 1, false),
        Procedure::ReaddirPlus => plan(listing::readdir_plus, O::Readdir, 1, false),
        Procedure::Fsstat => plan(metadata::fsstat, O::Getattr, 1, false),
        Procedure::Fsinfo => plan(metadata::fsinfo, O::Getattr, 1, false),
        Procedure::Pathconf => plan(metadata::pathconf, O::Getattr, 1, false),
        Procedure::Commit => plan(data::commit, O::Commit, 2, false),
    }
}

/// NFSACL has NFSv3's handles, statuses and attributes, so its calls are run in the same way.
fn plan_for_acls(procedure: nfsacl::Procedure) -> Plan {
    match procedure {
        nfsacl::Procedure::Null => plan(Procedure::Null),
        nfsacl::Procedure::Get => Plan { run: acls::get, ..plan(Procedure::Access) },
        nfsacl::Procedure::Set => {
            Plan { run: acls::set, failure_attributes: 1, ..plan(Procedure::Setattr) }
        }
    }
}

pub(crate) struct Nfs3 {
    replies: Replies,
}

#[derive(Default)]
pub(crate) struct Local {
    /// Whether this thread has seen a call whose reply is cached, and so has to expire it.
    minds_replies: bool,
}

/// What a call keeps while it waits.
#[derive(Default)]
pub(crate) struct Progress {
    first_run: Option<FirstRun>,
}

impl Nfs3 {
    pub fn new() -> Self {
        Self { replies: Replies::new() }
    }

    pub fn serve(
        &self,
        local: &mut Local,
        request: &mut Request<'_>,
        reply: &mut Reply,
        progress: &mut Progress,
    ) -> Result<(), Unanswered> {
        let procedure = request.header.procedure;
        let plan = match request.header.program {
            nfsacl::PROGRAM => nfsacl::Procedure::from_wire(procedure).map(plan_for_acls),
            _ => Procedure::from_wire(procedure).map(plan),
        };
        let plan = plan.ok_or(Unanswered::Refused(Refusal::Procedure))?;
        request.record.operation = plan.operation;
        request.protection.is_waived = is_part_of_mounting(request);
        let start = reply.head().len();
        if plan.is_once_only && progress.first_run.is_none() {
            local.minds_replies = true;
            match self.replies.begin(self.key_of(request)) {
                Seen::Never(first_run) => progress.first_run = Some(first_run),
                Seen::Running(ended) => return Err(await_first_run(request, ended)),
                Seen::Answered(results) => {
                    reply.encoder().bytes(&results);
                    return Ok(());
                }
            }
        }
        match run(&plan, request, reply) {
            Err(Unanswered::Park { .. }) if !request.may_suspend => {
                reply.truncate(start);
                put_failure(&plan, request, reply, Status::Jukebox);
            }
            ran => ran?,
        }
        let results = &reply.head()[start..];
        let is_final = !results.starts_with(&(Status::Jukebox as u32).to_be_bytes());
        if let Some(first_run) = progress.first_run.take().filter(|_| is_final) {
            first_run.finish(request.peer.address, results, request.waiting.now);
        }
        Ok(())
    }

    /// A client resends on a new connection, and maybe from a new port. But only the start of a
    /// WRITE is compared, so as with the kernel's server its port must match too, where it has one.
    fn key_of(&self, request: &Request<'_>) -> Key {
        let (header, peer, arguments) = (request.header, request.peer, request.arguments);
        let caller = (request.claim.map(|claim| (claim.uid, claim.gid)), request.protection);
        let is_write = header.procedure == Procedure::Write as u32;
        let port = (is_write && !peer.rdma).then(|| peer.address.port());
        let compared =
            arguments.get(..COMPARED_WRITE_BYTES).filter(|_| is_write).unwrap_or(arguments);
        self.replies.key(peer.address.ip(), port, header.xid, (header.procedure, caller, compared))
    }

    /// Returns whether there is more to sweep later.
    pub fn sweep(&self, local: &mut Local) -> bool {
        local.minds_replies = local.minds_replies && self.replies.sweep(Instant::now());
        local.minds_replies
    }
}

/// A client asks this about an export's root before any user has a ticket (RFC 2623 §2.3.2).
#[inline]
fn is_part_of_mounting(request: &mut Request<'_>) -> bool {
    let procedure = Procedure::from_wire(request.header.procedure);
    matches!(procedure, Some(Procedure::Getattr | Procedure::Fsinfo | Procedure::Pathconf))
        && request.header.program != nfsacl::PROGRAM
        && request.access.table(request.grants).takes_kerberos()
        && arguments(request).and_then(handle).is_ok_and(|file| {
            let exported = request.access.table(request.grants).get(file.export());
            let allows =
                |entry: &Entry| entry.options.security.allows(request.protection.transport);
            exported.is_some_and(|it| it.export.root() == file && it.served().all(allows))
        })
}

/// Told to try later, the client would send a new call, which the first copy could then undo.
fn await_first_run(request: &mut Request<'_>, ended: Signal) -> Unanswered {
    match request.waiting.for_signal(ended, DUPLICATE_WAIT_LIMIT) {
        Delayed::Suspend if request.may_suspend => Unanswered::Park { brief: false },
        _ => Unanswered::Close,
    }
}

fn run(plan: &Plan, request: &mut Request<'_>, reply: &mut Reply) -> Result<(), Unanswered> {
    let start = reply.head().len();
    let status = match recalls::clear_the_way(request).and_then(|()| (plan.run)(request, reply)) {
        Ok(()) => return Ok(()),
        Err(Stop::Park { brief }) => return Err(Unanswered::Park { brief }),
        Err(Stop::Garbage) => return Err(Unanswered::Refused(Refusal::GarbageArguments)),
        Err(Stop::Status(status)) => status,
    };
    if status == Status::Rofs
        && let Ok(file) = arguments(request).and_then(handle)
    {
        request.note_read_only(file.export());
    }
    reply.truncate(start);
    put_failure(plan, request, reply, status);
    Ok(())
}

fn put_failure(plan: &Plan, request: &mut Request<'_>, reply: &mut Reply, status: Status) {
    request.record.failed = true;
    let mut encoder = reply.encoder();
    encoder.put(&status);
    for _ in 0..plan.failure_attributes {
        encoder.bool(false);
    }
}

fn arguments<'a, T: Decode<'a>>(request: &Request<'a>) -> Result<T, Stop> {
    Ok(Decoder::new(request.arguments).get()?)
}

fn handle(wire: nfs3::Handle<'_>) -> Result<Handle, Stop> {
    Ok(Handle::from_bytes(wire.0)?)
}

/// The file that `wire` names, and the store as the caller may use it in that file's export.
#[inline]
fn enter<'r>(
    request: &'r mut Request<'_>,
    wire: nfs3::Handle<'_>,
) -> Result<(Context<'r>, Handle), Stop> {
    let file = handle(wire)?;
    request.record.file = file.fileid();
    Ok((request.enter(file.export())?, file))
}

fn succeed(reply: &mut Reply, results: impl xdr::Encode) -> Done {
    reply.encoder().put(&Status::Ok).put(&results);
    Ok(())
}
