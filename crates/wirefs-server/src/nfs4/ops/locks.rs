//! LOCK, LOCKT and LOCKU (RFC 8881 §18.10 to §18.12).
//!
//! A blocking lock first waits here a little, which keeps short critical sections quick. Then it is
//! denied, and its owner is called back when it is worth asking again (§20.11).

use std::time::Duration;

use wirefs_proto::nfs4::{
    LockArgs, LockDenied, LockTestArgs, LockType, Locker, StateOwner, Status, UnlockArgs, share,
};
use wirefs_transport::server::Signal;

use super::conflicts::await_recalls;
use super::stateids::state_on_file;
use crate::file_state::{Conflict, Intent, Lock, LockOwner, LockWaiter, Range};
use crate::nfs4::compound::{Compound, regular};
use crate::nfs4::limits::{MAX_LOCK_WAIT, MAX_LOCKS_PER_FILE};
use crate::nfs4::state::issued::{StateKey, Target};
use crate::nfs4::stop::{Result, Stop, fail};

/// A local program does not say when it lets go, so a call that waits asks again this often.
const LOCAL_POLL: Duration = Duration::from_millis(20);

fn range_of(offset: u64, length: u64) -> Result<Range> {
    let last = match length {
        0 => None,
        u64::MAX => Some(u64::MAX),
        _ => offset.checked_add(length).map(|end| end - 1),
    };
    Ok(Range { first: offset, last: last.ok_or(Status::Inval)? })
}

fn is_exclusive(lock_type: LockType) -> bool {
    matches!(lock_type, LockType::Write | LockType::WriteWaiting)
}

fn blocks(args: &LockArgs<'_>) -> bool {
    !args.reclaim && matches!(args.lock_type, LockType::ReadWaiting | LockType::WriteWaiting)
}

pub(super) fn lock(c: &mut Compound<'_, '_>, args: &LockArgs<'_>) -> Result {
    regular(c.progress.current)?;
    let (range, exclusive) = (range_of(args.offset, args.length)?, is_exclusive(args.lock_type));
    let (file, open, owner) = locker_of(c, args)?;
    let (nfs4, wanted) = (c.nfs4, Lock { owner, range, exclusive });
    check_limits(c, file)?;
    if exclusive {
        // The kernel's lock needs the file open for writing.
        await_recalls(c, file.id, Intent::Write)?;
    }
    check_other_clients(c, args, file, &wanted)?;
    c.caller.need_worker()?;
    nfs4.mirrors.with(nfs4.files(), file.id, c.now(), |mirror| {
        check_other_clients(c, args, file, &wanted)?;
        if let Some(local) = mirror.lock(&c.caller.on(&file.handle)?, &file.handle, &wanted)? {
            return wait_for_local(c, args, file, &wanted, &local);
        }
        let granted = c.account()?.lock(&open, wanted);
        if granted.is_err() {
            // The open was closed meanwhile, and nothing else would release this lock.
            mirror.release(range)?;
        }
        c.put_stateid(granted?);
        Ok(())
    })
}

/// The file, the open under which a lock is asked for, and its owner.
fn locker_of(
    c: &mut Compound<'_, '_>,
    args: &LockArgs<'_>,
) -> Result<(Target, StateKey, LockOwner)> {
    let (Locker::Existing { stateid, .. } | Locker::New { open: stateid, .. }) = args.locker;
    let admitted = c.nfs4.state.admit(c.client()?, args.reclaim);
    let issued =
        state_on_file(c, stateid).map_err(|stop| admitted.err().map_or(stop, Stop::from))?;
    // A lock that was kept under a reclaimed delegation takes nothing from anyone.
    let client = c.client()?.id;
    let is_covered =
        || c.nfs4.files().with(issued.file.id, c.now(), |it| it.delegation_of(client).is_some());
    if admitted != Err(Status::Grace) || !is_covered() {
        admitted?;
    }
    let account = c.account()?;
    let (open, owner) = match args.locker {
        Locker::Existing { .. } => account.holdings.locker(&issued.key)?,
        Locker::New { owner, .. } => (issued.key, account.lock_owner(owner.name)),
    };
    let needed = if is_exclusive(args.lock_type) { share::WRITE } else { share::READ };
    if account.holdings.access_of_open(&open)? & needed == 0 {
        return fail(Status::OpenMode);
    }
    Ok((issued.file, open, owner))
}

fn check_other_clients(
    c: &mut Compound<'_, '_>,
    args: &LockArgs<'_>,
    file: Target,
    wanted: &Lock<LockOwner>,
) -> Result {
    let (nfs4, now) = (c.nfs4, c.now());
    // All in one step, or the lock could be freed before its waiter is known.
    let outcome = nfs4.files().with(file.id, now, |state| match state.check_lock(wanted) {
        Ok(()) => Ok(None),
        Err(Conflict::Passing(signal)) => Err(c.stop_at(Conflict::Passing(signal))),
        Err(Conflict::Lasting(held)) if blocks(args) => {
            if may_wait(c, state.next_release(), MAX_LOCK_WAIT) {
                return Err(Stop::Park);
            }
            state.add_lock_waiter(LockWaiter { wanted: wanted.clone(), handle: file.handle });
            Ok(Some(held))
        }
        Err(Conflict::Lasting(held)) => Ok(Some(held)),
    });
    match outcome? {
        None => Ok(()),
        Some(_) if args.reclaim => fail(Status::ReclaimConflict),
        Some(held) => deny_for_client(c, &held),
    }
}

fn wait_for_local(
    c: &mut Compound<'_, '_>,
    args: &LockArgs<'_>,
    file: Target,
    wanted: &Lock<LockOwner>,
    local: &Lock<()>,
) -> Result {
    if args.reclaim {
        return fail(Status::ReclaimConflict);
    } else if blocks(args) {
        let waited = c.caller.request.waiting.so_far();
        if may_wait(c, Signal::default(), (waited + LOCAL_POLL).min(MAX_LOCK_WAIT)) {
            return Err(Stop::Park);
        }
        c.account()?.poll_local_lock(file.handle, wanted.owner.name.clone());
    }
    deny(c, LOCAL_OWNER, local)
}

fn may_wait(c: &mut Compound<'_, '_>, signal: Signal, limit: Duration) -> bool {
    c.caller.request.may_suspend && c.await_signal(signal, limit) == Stop::Park
}

pub(super) fn test(c: &mut Compound<'_, '_>, args: &LockTestArgs<'_>) -> Result {
    let handle = regular(c.progress.current)?;
    let (range, exclusive) = (range_of(args.offset, args.length)?, is_exclusive(args.lock_type));
    c.check_no_reclaim_pending()?;
    let (nfs4, file) = (c.nfs4, c.identify(handle)?);
    let wanted = Lock { owner: c.account()?.lock_owner(args.owner.name), range, exclusive };
    // The holder of a delegation keeps its locks to itself.
    let intent = if exclusive { Intent::Alter } else { Intent::Read };
    await_recalls(c, file.id, intent)?;
    match nfs4.files().with(file.id, c.now(), |state| state.check_lock(&wanted)) {
        Ok(()) => c.caller.need_worker()?,
        Err(Conflict::Passing(signal)) => return Err(c.stop_at(Conflict::Passing(signal))),
        Err(Conflict::Lasting(held)) => return deny_for_client(c, &held),
    }
    let now = c.now();
    let files = c.caller.on(&handle)?;
    let local =
        nfs4.mirrors.with(nfs4.files(), file.id, now, |it| it.test(&files, &handle, &wanted));
    local?.map_or(Ok(()), |local| deny(c, LOCAL_OWNER, &local))
}

pub(super) fn unlock(c: &mut Compound<'_, '_>, args: &UnlockArgs) -> Result {
    c.caller.need_worker()?;
    let (nfs4, range) = (c.nfs4, range_of(args.offset, args.length)?);
    let issued = state_on_file(c, args.stateid)?;
    let (file, (_, owner)) = (issued.file, c.client()?.holdings().locker(&issued.key)?);
    if nfs4.files().with(file.id, c.now(), |state| state.locks().would_split(&owner, range)) {
        check_limits(c, file)?;
    }
    let stateid = nfs4.mirrors.with(nfs4.files(), file.id, c.now(), |mirror| -> Result<_> {
        let stateid = c.account()?.unlock(&issued.key, range)?;
        mirror.release(range)?;
        Ok(stateid)
    })?;
    c.put_stateid(stateid);
    Ok(())
}

/// No status of LOCK names a limit, and DELAY would have the client ask for ever.
fn check_limits(c: &Compound<'_, '_>, file: Target) -> Result {
    let on_file = c.nfs4.files().with(file.id, c.now(), |state| state.locks().locks().len());
    if on_file < MAX_LOCKS_PER_FILE && c.account()?.has_room_for_lock() {
        return Ok(());
    }
    c.nfs4.state.registry().warn_of_limit("byte-range locks", c.sender());
    fail(Status::ServerFault)
}

const LOCAL_OWNER: StateOwner<'_> = StateOwner { client_id: 0, name: b"" };

fn deny_for_client(c: &mut Compound<'_, '_>, held: &Lock<LockOwner>) -> Result {
    deny(c, StateOwner { client_id: held.owner.holder.id(), name: &held.owner.name }, held)
}

fn deny<T>(c: &mut Compound<'_, '_>, owner: StateOwner<'_>, held: &Lock<T>) -> Result {
    let Range { first, last } = held.range;
    c.put(&LockDenied {
        offset: first,
        length: if last == u64::MAX { u64::MAX } else { last - first + 1 },
        lock_type: if held.exclusive { LockType::Write } else { LockType::Read },
        owner,
    });
    c.check_room(0)?;
    fail(Status::Denied)
}
