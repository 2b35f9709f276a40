//! When an OPEN gets a delegation, and DELEGRETURN (RFC 8881 §10.4, §18.6; RFC 9754 §4, §5).

use wirefs_proto::nfs4::delegation_type::{READ, READ_WITH_TIMES, WRITE, WRITE_WITH_TIMES};
use wirefs_proto::nfs4::{Ace, Claim, Delegation, OpenArgs, Stateid, WhyNoDelegation, share};
use wirefs_store::{Handle, LeaseKind};

use super::stateids::state_on_file;
use crate::file_state::{DelegationKind, Urgency};
use crate::nfs4::compound::Compound;
use crate::nfs4::limits::LEAST_STRIPED_BYTES;
use crate::nfs4::state::account::Offer;
use crate::nfs4::state::holdings::Resources;
use crate::nfs4::state::issued::Target;
use crate::nfs4::stop::Result;

/// Allows nothing, so the client asks before it lets another user open the file (§10.4).
const NO_PERMISSIONS: Ace<'_> =
    Ace { kind: 0, flags: 0, mask: 0, who: wirefs_proto::nfs4::Who::Name(b"") };
/// With a limit of 0 bytes, the client flushes at each close, and hears of a full disk (§10.4.1).
const LIMIT_BY_SIZE: u32 = 1;

/// The delegation that would help this OPEN, before the file is looked at.
fn wished_for(args: &OpenArgs<'_>) -> Option<Offer> {
    let (access, wish) = (args.access & share::BOTH, args.access & share::WANT_MASK);
    let mut offer = Offer {
        kind: if access == share::READ { DelegationKind::Read } else { DelegationKind::Write },
        has_times: false,
        is_brief: false,
        replaces_open: args.access & share::WANT_OPEN_XOR_DELEGATION != 0,
        is_reclaim: false,
        change: 0,
        resources: Resources::default(),
    };
    match (args.claim, wish, offer.kind) {
        (Claim::Previous { delegation_type: held @ (WRITE | WRITE_WITH_TIMES) }, ..) => {
            let has_times = held == WRITE_WITH_TIMES && offer.kind == DelegationKind::Write;
            return Some(Offer { has_times, replaces_open: false, is_reclaim: true, ..offer });
        }
        (Claim::Previous { delegation_type: READ | READ_WITH_TIMES }, _, DelegationKind::Read) => {
            return Some(Offer { replaces_open: false, is_reclaim: true, ..offer });
        }
        (
            Claim::Previous { .. } | Claim::DelegatedName { .. } | Claim::DelegatedHandle { .. },
            ..,
        ) => {
            return None;
        }
        // A file that is only written is seldom opened again. Its delegation pays by saving the
        // CLOSE, and must soon be back, since local readers have to wait for it.
        (_, 0, _) if access == share::WRITE && offer.replaces_open => offer.is_brief = true,
        (_, 0, _) if access == share::WRITE => return None,
        (_, 0 | share::WANT_ANY_DELEGATION, _)
        | (_, share::WANT_READ_DELEGATION, DelegationKind::Read)
        | (_, share::WANT_WRITE_DELEGATION, DelegationKind::Write) => {}
        _ => return None,
    }
    // Times that the client keeps are lost if either end crashes, so it keeps them only briefly.
    offer.has_times = offer.is_brief && args.access & share::WANT_DELEGATED_TIMES != 0;
    Some(offer)
}

/// A delegation for this OPEN, if the client can be called back and local changes can be seen.
/// `name` is how the OPEN found the file, and `created` whether it made it.
pub(super) fn prepare(
    c: &mut Compound<'_, '_>,
    args: &OpenArgs<'_>,
    file: Target,
    name: Option<(&Handle, &[u8])>,
    created: bool,
) -> Result<Option<Offer>> {
    let Some(mut offer) = wished_for(args) else { return Ok(None) };
    let (nfs4, client, now) = (c.nfs4, c.client()?, c.now());
    let is_welcome = client.can_be_called()
        && !nfs4.is_stopping()
        && (created || !nfs4.files().was_contended(file.id, now));
    if !(is_welcome || offer.is_reclaim)
        || !c.account()?.has_room_for_delegation()
        || !nfs4
            .files()
            .with(file.id, now, |it| it.can_delegate(client.id, offer.kind, offer.is_reclaim))
    {
        return Ok(None);
    }
    let files = c.caller.on(&file.handle)?;
    let kind = match offer.kind {
        DelegationKind::Read => LeaseKind::Read,
        DelegationKind::Write => LeaseKind::Write,
    };
    if kind == LeaseKind::Write && !offer.is_reclaim {
        let found = files.attributes(&file.handle)?;
        // It would only be recalled again, to make way for a layout.
        let is_striped = nfs4.cluster().is_some() && found.size >= LEAST_STRIPED_BYTES;
        if is_striped || is_program(found.mode) {
            return Ok(None);
        }
    }
    offer.resources.lease = files.lease(&file.handle, kind, name)?;
    // A reclaimed one is recalled at once, and must be granted for the locks kept under it.
    if offer.resources.lease.is_none() && !offer.is_reclaim {
        return Ok(None);
    }
    offer.resources.hold = Some(files.hold(&file.handle));
    if kind == LeaseKind::Write {
        let attributes = files.attributes(&file.handle)?;
        offer.change = attributes.change;
        // Only they may set the times that come back.
        offer.has_times &= created || [0, attributes.uid].contains(&files.identity.uid());
    }
    Ok(Some(offer))
}

/// The kernel wakes a local `execve` that waits for our lease before it counts our descriptor as
/// closed (`__fput`), so a program under a write delegation can fail with ETXTBSY.
fn is_program(mode: u32) -> bool {
    mode & 0o111 != 0
}

/// Call when the holder of a write delegation has set its file's mode.
pub(super) fn recall_if_program(c: &mut Compound<'_, '_>, file: Handle, mode: u32) -> Result {
    if is_program(mode) {
        let id = c.identify(file)?.id;
        c.nfs4.files().with(id, c.now(), |state| state.recall_where(Urgency::Routine, |_| true));
    }
    Ok(())
}

/// What the OPEN's result says of `granted`, of which `offer` has the terms.
pub(super) fn granted(
    stateid: Stateid,
    kind: DelegationKind,
    has_times: bool,
    recall: bool,
) -> Delegation<'static> {
    let (permissions, limit_by, limit) = (NO_PERMISSIONS, LIMIT_BY_SIZE, 0);
    match (kind, has_times) {
        (DelegationKind::Read, _) => Delegation::Read { stateid, recall, permissions },
        (_, false) => Delegation::Write { stateid, recall, limit_by, limit, permissions },
        (_, true) => Delegation::WriteWithTimes { stateid, recall, limit_by, limit, permissions },
    }
}

/// A client that stated a wish must be told why it gets none (§18.16.3).
pub(super) fn refused(access: u32) -> Delegation<'static> {
    let why = match access & share::WANT_MASK {
        0 => return Delegation::None,
        share::WANT_NO_DELEGATION => WhyNoDelegation::NotWanted,
        share::WANT_CANCEL => WhyNoDelegation::Cancelled,
        _ => WhyNoDelegation::Resource { will_signal: false },
    };
    Delegation::Refused { why }
}

pub(super) fn give_back(c: &mut Compound<'_, '_>, stateid: Stateid) -> Result {
    let issued = state_on_file(c, stateid)?;
    let (key, handle) = (issued.key, &issued.file.handle);
    c.caller.on(handle)?.prepare_close(handle)?;
    let mut account = c.account()?;
    if account.holdings.delegation(&key)?.resources.may_wait() {
        c.caller.need_worker()?;
    }
    let released = account.return_delegation(&key)?;
    drop(account);
    c.nfs4.release(released);
    Ok(())
}
