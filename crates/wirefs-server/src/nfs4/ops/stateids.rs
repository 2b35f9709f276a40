//! What a stateid allows (RFC 8881 §8.2), TEST_STATEID and FREE_STATEID (§18.38, §18.48).

use std::sync::Arc;

use wirefs_proto::nfs4::{List, Stateid, Status, share};
use wirefs_store::Handle;

use super::conflicts::await_recalls;
use super::data_server;
use crate::file_state::{Intent, Share};
use crate::nfs4::compound::{Compound, Position, Sequencing, regular};
use crate::nfs4::service::Role;
use crate::nfs4::state::issued::{Issued, StateKind};
use crate::nfs4::stop::{Result, fail};

/// `stateid`, or the one at `position` that it stands for, as it was returned (§16.2.3.1.2).
#[inline]
pub(super) fn resolve(stateid: Stateid, position: Option<Position>) -> Result<Stateid> {
    if stateid != Stateid::CURRENT {
        return Ok(stateid);
    }
    Ok(position.and_then(|position| position.stateid).ok_or(Status::BadStateid)?)
}

/// What a valid stateid of the caller stands for.
#[inline]
fn look_up<'c>(c: &'c mut Compound<'_, '_>, stateid: Stateid) -> Result<&'c Arc<Issued>> {
    let Sequencing::Running(running) = &c.progress.sequencing else {
        return fail(Status::OpNotInSession);
    };
    let client = &running.session.client;
    let issued = c.seen.issued(client, stateid.other)?;
    issued.check(client.id, stateid.seqid)?;
    Ok(issued)
}

/// The current file, if `stateid` allows `access` to it.
#[inline]
pub(super) fn file_for(c: &mut Compound<'_, '_>, access: u32, stateid: Stateid) -> Result<Handle> {
    match &c.nfs4.role {
        Role::Data(view) => data_server::file_for(c, view, access, stateid),
        _ => file_at(c, c.progress.current, access, stateid),
    }
}

#[inline]
pub(super) fn file_at(
    c: &mut Compound<'_, '_>,
    position: Option<Position>,
    access: u32,
    given: Stateid,
) -> Result<Handle> {
    let file = regular(position)?;
    let intent = if access == share::WRITE { Intent::Write } else { Intent::Read };
    let is_reserved = if given == Stateid::ANONYMOUS || given == Stateid::READ_BYPASS {
        c.check_no_reclaim_pending()?;
        false
    } else {
        let stateid = resolve(given, position)?;
        let seqid = if given == Stateid::CURRENT { 0 } else { stateid.seqid };
        let issued = look_up(c, Stateid { seqid, ..stateid })?;
        match issued.access() & access != 0 {
            _ if issued.file.handle != file => return fail(Status::BadStateid),
            // The client may also have a read delegation, which a write has to wait for.
            true if intent == Intent::Write && !matches!(issued.kind, StateKind::Delegation) => {
                true
            }
            true => return Ok(file),
            false if intent == Intent::Write => return fail(Status::OpenMode),
            // A client that writes part of a page may first have to read it (§9.1.2).
            false => false,
        }
    };
    if c.nfs4.files().may_restrict(file.fileid(), intent) {
        let id = c.identify(file)?.id;
        if !is_reserved {
            let wanted = Share { access, deny: share::NONE };
            let checked = c.nfs4.files().with(id, c.now(), |state| state.check_share(wanted));
            checked.map_err(|conflict| c.stop_at(conflict.map(|()| Status::Locked)))?;
        }
        await_recalls(c, id, intent)?;
    }
    Ok(file)
}

/// The caller's state on the current file, for an operation that changes it.
pub(super) fn state_on_file(c: &mut Compound<'_, '_>, stateid: Stateid) -> Result<Arc<Issued>> {
    let file = c.file()?;
    state_on(c, &file, resolve(stateid, c.progress.current)?)
}

pub(super) fn state_on(
    c: &Compound<'_, '_>,
    file: &Handle,
    stateid: Stateid,
) -> Result<Arc<Issued>> {
    let client = c.client()?;
    let issued = client.holdings().issued(&stateid.other).cloned();
    let issued = issued.filter(|it| it.file.handle == *file).ok_or(Status::BadStateid)?;
    issued.check(client.id, stateid.seqid)?;
    Ok(issued)
}

pub(super) fn test(c: &mut Compound<'_, '_>, stateids: &List<'_, Stateid>) -> Result {
    c.check_room(4 + 4 * stateids.len())?;
    c.put(&(stateids.len() as u32));
    let client = c.client()?.clone();
    for Stateid { seqid, other } in stateids.iter() {
        let checked = c.seen.issued(&client, other).and_then(|it| it.check(client.id, seqid));
        let failure = checked.err().filter(|_| !client.holdings().layouts.has(&other));
        c.put(&failure.unwrap_or(Status::Ok));
    }
    Ok(())
}

pub(super) fn free(c: &mut Compound<'_, '_>, stateid: Stateid) -> Result {
    let stateid = resolve(stateid, c.progress.current)?;
    match look_up(c, stateid).map(drop) {
        Err(stop) if stop != Status::DelegRevoked.into() => Err(stop),
        _ => Ok(c.account()?.free(&stateid.other)?),
    }
}
