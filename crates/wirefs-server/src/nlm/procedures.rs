//! The NLM procedures that clients call.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use wirefs_proto::nfs3;
use wirefs_proto::nlm::{
    self, Answer, CancelArgs, LockArgs, Name, Procedure, ShareArgs, Status, TestArgs, UnlockArgs,
    nsm,
};
use wirefs_proto::rpc::Refusal;
use wirefs_proto::xdr::Decoder;
use wirefs_store::{Context, Errno, Error, FileId, Handle, LockKind};
use wirefs_sys::Patience;
use wirefs_transport::server::{Peer, Reply, Signal};

use super::holdings::{Agent, Obstacle, Waiter, svid_of};
use super::hosts::{Host, HostKey};
use super::service::Nlm;
use super::waiting::{Blocked, callback_for};
use crate::access::Denied;
use crate::file_state::{Conflict, Lock, LockOwner, Range, Share};
use crate::recalls::Delayed;
use crate::request::{Request, Unanswered};
use crate::status::Statuses;
use crate::watch::Operation;

/// NLM's only way to say "ask again in a few seconds".
const LATER: Status = Status::GracePeriod;

enum Stop {
    Status(Status),
    /// For what the request's `waiting` names.
    Suspend,
}

impl From<Status> for Stop {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        if error == Error::Os(Errno::NOLCK) {
            Status::NoLocks.into()
        } else {
            Statuses::of_error(error).into()
        }
    }
}

impl From<Denied> for Stop {
    fn from(denied: Denied) -> Self {
        Statuses::of_denial(denied).into()
    }
}

impl From<Option<Statuses>> for Stop {
    fn from(statuses: Option<Statuses>) -> Self {
        Self::Status(match statuses.map(|it| it.v3) {
            None | Some(nfs3::Status::Jukebox) => LATER,
            Some(nfs3::Status::Stale | nfs3::Status::BadHandle) => Status::StaleHandle,
            Some(nfs3::Status::Rofs) => Status::ReadOnly,
            Some(_) => Status::Failed,
        })
    }
}

type Done = Result<(), Stop>;

struct Call<'a, 'r> {
    nlm: &'a Arc<Nlm>,
    request: &'a mut Request<'r>,
    peer: &'a Peer,
    /// The lock that denies a TEST.
    holder: Option<Lock<Option<LockOwner>>>,
}

pub(crate) fn serve(
    nlm: &Arc<Nlm>,
    request: &mut Request<'_>,
    peer: &Peer,
    reply: &mut Reply,
) -> Result<(), Unanswered> {
    let (mut decoder, unserved) =
        (Decoder::new(request.arguments), Unanswered::Refused(Refusal::Procedure));
    let Some(procedure) = Procedure::from_wire(request.header.procedure) else {
        return Err(unserved);
    };
    request.record.operation = Operation::Lock;
    // Clients send NLM plainly, whatever their mount uses, and the kernel's server takes it so.
    request.protection.is_waived = true;
    let mut call = Call { nlm, request, peer, holder: None };
    let cookie = decoder.clone().get();
    let outcome = match procedure {
        Procedure::Null => return Ok(()),
        Procedure::Granted => return Err(unserved),
        Procedure::FreeAll => {
            call.free_all(decoder.get()?);
            return Ok(());
        }
        Procedure::Test => call.test(decoder.get()?),
        Procedure::Lock | Procedure::UnmonitoredLock => call.lock(decoder.get()?),
        Procedure::Cancel => call.cancel(decoder.get()?),
        Procedure::Unlock => call.unlock(decoder.get()?),
        Procedure::Share => call.share(decoder.get()?),
        Procedure::Unshare => call.unshare(decoder.get()?),
    };
    let status = match outcome {
        Ok(()) => Status::Granted,
        Err(Stop::Status(status)) => status,
        // Brief calls of a connection run in order, so a CANCEL does not overtake its LOCK.
        Err(Stop::Suspend) if call.request.may_suspend => {
            return Err(Unanswered::Park { brief: true });
        }
        Err(Stop::Suspend) => LATER,
    };
    call.request.record.failed = !matches!(status, Status::Granted | Status::Blocked);
    let mut encoder = reply.encoder();
    encoder.put(&Answer { cookie: cookie?, status });
    if let Some(Lock { owner, range: Range { first, last }, exclusive }) = call.holder {
        let length = if last >= i64::MAX as u64 { 0 } else { last - first + 1 };
        let svid = owner.as_ref().map_or(0, svid_of);
        encoder.put(&nlm::Holder { exclusive, svid, owner: Name(b""), offset: first, length });
    } else if matches!(procedure, Procedure::Share | Procedure::Unshare) {
        encoder.u32(0);
    }
    Ok(())
}

fn range_of(lock: &nlm::Lock<'_>) -> Result<Range, Status> {
    let last = lock.length.checked_sub(1).map_or(Some(u64::MAX), |it| lock.offset.checked_add(it));
    Ok(Range { first: lock.offset, last: last.ok_or(Status::TooBig)? })
}

impl Call<'_, '_> {
    fn files(&mut self, file: &Handle) -> Result<Context<'_>, Denied> {
        self.request.enter(file.export())
    }

    /// Moves to a worker, checks the export's rules, and finds the caller's host.
    fn begin(
        &mut self,
        name: Name<'_>,
        wire: nfs3::Handle<'_>,
    ) -> Result<(Arc<Host>, (FileId, Handle)), Stop> {
        let (handle, is_on_loop) =
            (Handle::from_bytes(wire.0)?, self.request.patience == Patience::Inline);
        self.request.record.file = handle.fileid();
        let files = match self.files(&handle) {
            Ok(_) | Err(Denied::WouldBlock) if is_on_loop => return Err(Stop::Suspend),
            files => files?,
        };
        files.check(&handle)?;
        let id = files.file_id(&handle)?;
        let key = HostKey {
            address: self.peer.address.ip(),
            server: self.peer.local_address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()),
            name: name.0.escape_ascii().to_string(),
        };
        let host = self.nlm.host(key).ok_or(Status::NoLocks)?;
        host.state.lock().last_call = Some(self.request.waiting.now);
        Ok((host, (id, handle)))
    }

    fn check_rights(&mut self, file: &Handle, exclusive: bool) -> Done {
        let files = self.files(file)?;
        let kind = if exclusive { LockKind::Exclusive } else { LockKind::Shared };
        Ok(files.check_lock(file, kind)?)
    }

    fn wanted(
        &self,
        host: &Host,
        lock: &nlm::Lock<'_>,
        exclusive: bool,
    ) -> Result<Lock<LockOwner>, Status> {
        Ok(Lock { owner: self.nlm.owner(host, lock.svid), range: range_of(lock)?, exclusive })
    }

    /// Checks the grace period and the limits, and lists the host for the next restart.
    fn admit(&self, host: &Host, file: FileId, reclaim: bool) -> Done {
        if !self.nlm.nfs4.admits_host(&host.key.listed(), reclaim) {
            return Err(Status::GracePeriod.into());
        } else if !self.nlm.has_room(host, file) {
            return Err(Status::NoLocks.into());
        }
        self.nlm.enrol(host);
        Ok(())
    }

    fn await_signal(&mut self, signal: Signal) -> Stop {
        let waiting = &mut self.request.waiting;
        match waiting.for_signal(signal, waiting.limit()) {
            Delayed::Suspend => Stop::Suspend,
            Delayed::TryLater => LATER.into(),
        }
    }

    fn test(&mut self, TestArgs { exclusive, lock, .. }: TestArgs<'_>) -> Done {
        let (nlm, (host, file)) = (self.nlm, self.begin(lock.caller, lock.file)?);
        self.check_rights(&file.1, false)?;
        if nlm.nfs4.in_grace() {
            return Err(Status::GracePeriod.into());
        }
        let wanted = self.wanted(&host, &lock, exclusive)?;
        let files = self.files(&file.1)?;
        nlm.visit(&host, file, |visit| visit.test(&files, &wanted))?.map_err(|obstacle| {
            match obstacle {
                Obstacle::Passing(signal) => self.await_signal(signal),
                Obstacle::Lock(held) => {
                    self.holder = Some(held);
                    Status::Denied.into()
                }
            }
        })
    }

    fn lock(&mut self, arguments: LockArgs<'_>) -> Done {
        let LockArgs { cookie, block, exclusive, lock, reclaim, state } = arguments;
        let (nlm, (host, file)) = (self.nlm, self.begin(lock.caller, lock.file)?);
        let wanted = self.wanted(&host, &lock, exclusive)?;
        // The host's own statd may tell of the same restart again, after the grace period.
        if reclaim
            && nlm
                .visit(&host, file, |it| it.unheld(&wanted.owner, wanted.range, exclusive))
                .is_empty()
        {
            return Ok(());
        }
        self.check_rights(&file.1, exclusive)?;
        self.admit(&host, file.0, reclaim)?;
        let (since, blocks) = (*self.request.waiting.since, block && !reclaim);
        let files = self.files(&file.1)?;
        let obstacle = nlm.visit(&host, file, |visit| {
            if since.is_some_and(|since| host.state.lock().has_released(file.0, lock.svid, since)) {
                return Err(Stop::from(LATER));
            }
            let Err(obstacle) = visit.lock(&files, &wanted, state, None)? else {
                // The owner hears of it by this reply, so no callback may take it back.
                visit.dismiss(|it| it.wanted == wanted || has_gained(it, &wanted));
                return Ok(None);
            };
            if blocks && !visit.holdings.waiters.iter().any(|it| it.wanted == wanted) {
                let (agent, wanted) = (Agent::new(host.agent.id()), wanted.clone());
                let blocked = Blocked {
                    nlm: nlm.clone(),
                    host: host.clone(),
                    file,
                    agent: agent.clone(),
                    identity: files.identity.clone(),
                    options: files.options,
                    callback: callback_for(&TestArgs { cookie, exclusive, lock }),
                };
                visit.holdings.waiters.push(Waiter {
                    wanted,
                    agent,
                    nsm_state: state,
                    gained: None,
                });
                _ = nlm.tasks.send(Box::pin(Arc::new(blocked).run()));
            }
            Ok(Some(obstacle))
        })?;
        match obstacle {
            _ if host.is_retired.load(SeqCst) => Err(LATER.into()),
            None => Ok(()),
            Some(_) if blocks => Err(Status::Blocked.into()),
            Some(Obstacle::Passing(signal)) => Err(self.await_signal(signal)),
            Some(Obstacle::Lock(_)) => Err(Status::Denied.into()),
        }
    }

    fn cancel(&mut self, CancelArgs { exclusive, lock, .. }: CancelArgs<'_>) -> Done {
        let (host, file) = self.begin(lock.caller, lock.file)?;
        let wanted = self.wanted(&host, &lock, exclusive)?;
        Ok(self.nlm.visit(&host, file, |visit| {
            host.state.lock().note_release(file.0, lock.svid, visit.now);
            visit.cancel(|waiter| waiter.wanted == wanted)
        })?)
    }

    /// Needs no right to the file, which may have been lost since it was locked.
    fn unlock(&mut self, UnlockArgs { lock, .. }: UnlockArgs<'_>) -> Done {
        let (nlm, (host, file)) = (self.nlm, self.begin(lock.caller, lock.file)?);
        let freed = self.wanted(&host, &lock, false)?;
        let Lock { owner, range, .. } = &freed;
        nlm.visit(&host, file, |visit| {
            let splits =
                visit.table.with(file.0, visit.now, |it| it.locks().would_split(owner, *range));
            if splits && !nlm.has_room(&host, file.0) {
                return Err(Status::NoLocks.into());
            }
            host.state.lock().note_release(file.0, lock.svid, visit.now);
            visit.dismiss(|waiter| has_gained(waiter, &freed));
            Ok(visit.unlock(owner, *range)?)
        })
    }

    fn share(&mut self, arguments: ShareArgs<'_>) -> Done {
        let (nlm, (host, file)) = (self.nlm, self.begin(arguments.caller, arguments.file)?);
        let both = Share::READ | Share::WRITE;
        let share = Share { access: arguments.access & both, deny: arguments.deny & both };
        self.check_rights(&file.1, share.access & Share::WRITE != 0)?;
        self.admit(&host, file.0, arguments.reclaim)?;
        match nlm.visit(&host, file, |it| it.reserve(arguments.owner.0, share, nlm.owner(&host, 0)))
        {
            Ok(()) => Ok(()),
            Err(Conflict::Passing(signal)) => Err(self.await_signal(signal)),
            Err(Conflict::Lasting(())) => Err(Status::Denied.into()),
        }
    }

    fn unshare(&mut self, arguments: ShareArgs<'_>) -> Done {
        let (host, file) = self.begin(arguments.caller, arguments.file)?;
        self.nlm.visit(&host, file, |visit| visit.unreserve(arguments.owner.0));
        Ok(())
    }

    fn free_all(&self, change: nsm::Change<'_>) {
        self.nlm.host_restarted(self.peer.address.ip(), change.host.0, None);
    }
}

/// Whether `waiter` was granted some of what its owner now names in `lock`.
fn has_gained(waiter: &Waiter, lock: &Lock<LockOwner>) -> bool {
    let Waiter { wanted, gained, .. } = waiter;
    gained.is_some() && wanted.owner == lock.owner && wanted.range.overlaps(lock.range)
}
