//! OPEN, OPEN_DOWNGRADE and CLOSE (RFC 8881 §18.2, §18.16, §18.18).

use wirefs_proto::nfs4::{
    Bitmap, ChangeInfo, Claim, CreateHow, DowngradeArgs, Fattr, OPEN_LOCKTYPE_POSIX,
    OPEN_MAY_NOTIFY_LOCK, OPEN_NO_OPEN_STATEID, OpenArgs, OpenResult, Stateid, Status, attr, share,
};
use wirefs_store::{CreateMode, Errno, Error, Hold, Kind, NewAttributes};

use super::conflicts::await_recalls;
use super::delegations;
use super::metadata::{prepare_acls, set_acls};
use super::stateids::{state_on, state_on_file};
use crate::file_state::{Conflict, Intent, Share};
use crate::nfs4::attributes::{self, Facts, change_info};
use crate::nfs4::compound::{Claimed, Compound, Position, Underway, regular};
use crate::nfs4::limits::MAX_OPENS;
use crate::nfs4::namespace::{Node, name_symlink};
use crate::nfs4::service::disturb;
use crate::nfs4::state::account::{Offer, Opened};
use crate::nfs4::state::holdings::{Released, Resources};
use crate::nfs4::state::issued::{StateKind, Target};
use crate::nfs4::stop::{Result, Stop, fail};

const WISHES: u32 = share::WANT_MASK
    | share::WANT_SIGNAL_WHEN_AVAILABLE
    | share::WANT_PUSH_WHEN_UNCONTENDED
    | share::WANT_DELEGATED_TIMES
    | share::WANT_OPEN_XOR_DELEGATION;
const NO_CHANGE: ChangeInfo = ChangeInfo { atomic: false, before: 0, after: 0 };
/// Naming these as set tells the client that they hold the verifier, and that it must set them.
const VERIFIER_TIMES: Bitmap = Bitmap::of(&[attr::TIME_ACCESS, attr::TIME_MODIFY]);
/// How often a name is looked up whose file is replaced before it can be opened.
const MAX_OPEN_TRIES: usize = 16;

fn share_of(access: u32, deny: u32) -> Result<Share> {
    match (access & !WISHES, deny) {
        (access @ share::READ..=share::BOTH, ..=share::BOTH) => Ok(Share { access, deny }),
        _ => fail(Status::Inval),
    }
}

pub(super) fn open(c: &mut Compound<'_, '_>, args: &OpenArgs<'_>) -> Result {
    let (at, wanted) = (c.node()?, share_of(args.access, args.deny)?);
    admit(c, args.claim)?;
    let (claimed, hold) = hold_claimed(c, at, args, wanted)?;
    let file = c.identify(claimed.file)?;
    if claimed.truncate {
        truncate(c, args.claim, file, wanted)?;
    }
    let name = match (&at, args.claim) {
        (Node::Real(folder), Claim::Name { name }) => Some((folder, name)),
        _ => None,
    };
    let mut offer = delegations::prepare(c, args, file, name, claimed.created)?;
    let terms = offer.as_ref().map(|it| (it.kind, it.has_times, it.is_reclaim));
    let lease = offer.as_ref().and_then(|offer| offer.resources.lease.clone());
    let mut resources = Resources { hold: Some(hold), lease: None };
    let opened = c.account()?.open(file, args.owner.name, wanted, &mut resources, &mut offer);
    // A local program may have come between the lease and the delegation.
    if let Some(disturbance) = lease.and_then(|lease| lease.disturbance()) {
        disturb(c.nfs4.files(), file.id, disturbance, c.now());
    }
    if let Some(Offer { resources, .. }) = offer {
        c.nfs4.release_later(vec![Released { file: file.id, resources, had_locks: false }]);
    }
    let Opened { open, delegation } = opened.map_err(|it| stop_opening(c, args.claim, it))?;

    let mut flags = OPEN_LOCKTYPE_POSIX;
    flags |= u32::from(open.is_none()) * OPEN_NO_OPEN_STATEID;
    flags |= u32::from(c.client()?.can_be_called()) * OPEN_MAY_NOTIFY_LOCK;
    let stateid = open.or(delegation);
    c.progress.current = Some(Position { node: Node::Real(file.handle), stateid });
    let delegation = match delegation.zip(terms) {
        Some((stateid, (kind, has_times, is_reclaim))) => {
            if is_reclaim {
                c.account()?.recall(&stateid.other);
            }
            delegations::granted(stateid, kind, has_times, is_reclaim)
        }
        None => delegations::refused(args.access),
    };
    let Claimed { directory, attributes_set, .. } = claimed;
    let stateid = open.unwrap_or(Stateid::ANONYMOUS);
    c.put(&OpenResult { stateid, directory, flags, attributes_set, delegation });
    Ok(())
}

/// Everything that could refuse or suspend an OPEN for its client's sake, before a file is made.
fn admit(c: &mut Compound<'_, '_>, claim: Claim<'_>) -> Result {
    let (state, client) = (&c.nfs4.state, c.client()?.clone());
    let is_reclaim = matches!(claim, Claim::Previous { .. });
    // An open under a delegation takes nothing from those who have yet to reclaim.
    let is_covered = matches!(claim, Claim::DelegatedName { .. } | Claim::DelegatedHandle { .. });
    if !(is_covered && state.in_grace()) {
        state.admit(&client, is_reclaim)?;
    }
    let mut account = c.account()?;
    account.holdings.has_opened = true;
    let (has_room, is_enrolled) = (account.has_room_for_open(), account.holdings.is_enrolled);
    drop(account);
    if !has_room {
        if state.common.opens.clones() >= MAX_OPENS && state.registry().remove_one_absent(|_| true)
        {
            c.nfs4.settle_later();
            return fail(Status::Delay);
        }
        state.registry().warn_of_limit("open files", c.sender());
        return fail(Status::NoSpc);
    } else if is_reclaim || is_covered || is_enrolled {
        return Ok(());
    }
    c.caller.need_state_folder()?;
    state.registry().enrol(&client)?;
    c.nfs4.settle();
    client.holdings().is_enrolled = true;
    Ok(())
}

/// The file, once the caller may open it and its removal can no longer take it away.
fn hold_claimed(
    c: &mut Compound<'_, '_>,
    at: Node,
    args: &OpenArgs<'_>,
    wanted: Share,
) -> Result<(Claimed, Hold)> {
    for _ in 0..MAX_OPEN_TRIES {
        let claimed = claim(c, at, args).map_err(|stop| match stop {
            // Linux opens a device or a FIFO by itself only if it is told this.
            Stop::Fail(Status::WrongType) => Status::Symlink.into(),
            other => other,
        })?;
        let hold = c.caller.on(&claimed.file)?.hold(&claimed.file);
        match check_rights(c, args.claim, &claimed, wanted) {
            Err(Stop::Fail(Status::Stale)) if matches!(args.claim, Claim::Name { .. }) => {}
            checked => return checked.map(|()| (claimed, hold)),
        }
    }
    fail(Status::Delay)
}

fn claim(c: &mut Compound<'_, '_>, at: Node, args: &OpenArgs<'_>) -> Result<Claimed> {
    if let Some(Underway::Created(claimed)) = c.progress.underway.as_deref() {
        return Ok(*claimed);
    }
    match (args.claim, &args.create) {
        (Claim::Name { name }, Some(how)) => create_file(c, name, how),
        (Claim::Name { name } | Claim::DelegatedName { name, .. }, _) => find_file(c, at, name),
        (Claim::Handle, Some(_)) => fail(Status::Inval),
        (Claim::Handle | Claim::Previous { .. } | Claim::DelegatedHandle { .. }, _) => {
            existing(at, NO_CHANGE)
        }
        _ => fail(Status::NotSupp),
    }
}

fn existing(node: Node, directory: ChangeInfo) -> Result<Claimed> {
    let file = regular(Some(Position { node, stateid: None }))?;
    Ok(Claimed { file, directory, created: false, truncate: false, attributes_set: Bitmap::EMPTY })
}

fn find_file(c: &mut Compound<'_, '_>, folder: Node, name: &[u8]) -> Result<Claimed> {
    let found = c.caller.lookup(folder, name)?;
    let change = Facts::of(folder, Bitmap::EMPTY, &mut c.caller, c.nfs4)?.file.change;
    existing(found, ChangeInfo { atomic: false, before: change, after: change })
}

fn create_file(c: &mut Compound<'_, '_>, name: &[u8], how: &CreateHow<'_>) -> Result<Claimed> {
    let folder = c.target()?;
    let (mode, fattr) = match *how {
        CreateHow::Unchecked { attributes } => (CreateMode::Unchecked, attributes),
        CreateHow::Guarded { attributes } => (CreateMode::Guarded, attributes),
        CreateHow::Exclusive { verifier } => (CreateMode::Exclusive(verifier), Fattr::EMPTY),
        CreateHow::ExclusiveWithAttributes { verifier, attributes } => {
            (CreateMode::Exclusive(verifier), attributes)
        }
    };
    let mut new = attributes::to_set(&fattr, c.header.minor_version, c.caller.owners())?;
    let exclusive = matches!(mode, CreateMode::Exclusive(_));
    if exclusive && !fattr.mask.without(attributes::EXCLUSIVE_CREATE).is_empty() {
        return fail(Status::Inval);
    }
    let acls = prepare_acls(c, &folder, &fattr, Kind::Regular)?;
    // An existing file is truncated later, once it is clear that nobody objects.
    let truncate = new.size.take_if(|size| *size == 0).is_some();
    let made = match c.caller.on(&folder)?.create(&folder, name, mode, &new) {
        // O_CREAT of a file that exists changes nothing, so it works in a read-only export.
        Err(Error::Os(Errno::ROFS)) if mode == CreateMode::Unchecked && !truncate => {
            return match find_file(c, Node::Real(folder), name) {
                Err(Stop::Fail(Status::NoEnt)) => fail(Status::Rofs),
                found => found,
            };
        }
        made => made.map_err(name_symlink)?,
    };
    set_acls(c, &made.handle, acls.filter(|_| made.created))?;
    let attributes_set = match made.created {
        true if made.verifier_in_times => fattr.mask.union(VERIFIER_TIMES),
        true => fattr.mask,
        false if truncate => Bitmap::of(&[attr::SIZE]),
        false => Bitmap::EMPTY,
    };
    let claimed = Claimed {
        file: made.handle,
        directory: change_info(&made.folder),
        created: made.created,
        truncate: truncate && !made.created,
        attributes_set,
    };
    c.progress.underway = made.created.then(|| Box::new(Underway::Created(claimed)));
    Ok(claimed)
}

fn check_rights(
    c: &mut Compound<'_, '_>,
    claim: Claim<'_>,
    claimed: &Claimed,
    wanted: Share,
) -> Result {
    let file = &claimed.file;
    if let Claim::DelegatedName { delegation, .. } | Claim::DelegatedHandle { delegation } = claim {
        let issued = state_on(c, file, delegation)?;
        if !matches!(issued.kind, StateKind::Delegation) {
            return fail(Status::BadStateid);
        } else if wanted.access & !issued.access() == 0 {
            // The client has had this open for a while, whatever the file's mode is by now.
            return Ok(());
        }
    } else if claimed.created {
        return Ok(());
    }
    let (reads, mut writes) = (wanted.access & share::READ != 0, wanted.access & share::WRITE != 0);
    // The store opens the file to see that it can, and would wait on a worker for any lease.
    if writes
        && c.nfs4.files().may_restrict(file.fileid(), Intent::Alter)
        && c.caller.on(file)?.access(file)?.0.write
    {
        let (id, client) = (c.identify(*file)?.id, c.client()?.id);
        await_recalls(c, id, Intent::Alter)?;
        writes = c.nfs4.files().with(id, c.now(), |state| state.delegation_of(client).is_none());
    }
    let files = c.caller.on(file)?;
    match files.check_open(file, reads, writes) {
        // An owner may reclaim its open although it has since changed the file's mode.
        Err(Error::Os(Errno::ACCESS))
            if matches!(claim, Claim::Previous { .. })
                && files.attributes(file)?.uid == files.identity.uid() =>
        {
            Ok(())
        }
        checked => Ok(checked?),
    }
}

fn truncate(c: &mut Compound<'_, '_>, claim: Claim<'_>, file: Target, wanted: Share) -> Result {
    let writing = Share { access: wanted.access | share::WRITE, ..wanted };
    let checked = c.nfs4.files().with(file.id, c.now(), |state| state.check_share(writing));
    checked.map_err(|it| stop_opening(c, claim, it.map(|()| Status::ShareDenied)))?;
    await_recalls(c, file.id, Intent::Write)?;
    let empty = NewAttributes { size: Some(0), ..NewAttributes::default() };
    c.caller.on(&file.handle)?.set_attributes(&file.handle, &empty, None)?;
    Ok(())
}

fn stop_opening(c: &mut Compound<'_, '_>, claim: Claim<'_>, conflict: Conflict<Status>) -> Stop {
    c.stop_at(conflict.map(|status| match (status, claim) {
        (Status::ShareDenied, Claim::Previous { .. }) => Status::ReclaimConflict,
        _ => status,
    }))
}

pub(super) fn downgrade(c: &mut Compound<'_, '_>, args: &DowngradeArgs) -> Result {
    let wanted = share_of(args.access, args.deny)?;
    let key = state_on_file(c, args.stateid)?.key;
    let stateid = c.account()?.downgrade(&key, wanted)?;
    c.put_stateid(stateid);
    Ok(())
}

pub(super) fn close(c: &mut Compound<'_, '_>, stateid: Stateid) -> Result {
    let issued = state_on_file(c, stateid)?;
    c.caller.on(&issued.file.handle)?.prepare_close(&issued.file.handle)?;
    let mut account = c.account()?;
    if account.holdings.open_has_lockers(&issued.key)? {
        c.caller.need_worker()?;
    }
    let released = account.close(&issued.key)?;
    drop(account);
    c.nfs4.release(released);
    c.put_stateid(Stateid::INVALID);
    Ok(())
}
