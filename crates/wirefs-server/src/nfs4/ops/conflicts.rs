//! What an operation must wait for, or ask, where another client has the file delegated
//! (RFC 8881 §10.4).

use std::sync::{Arc, OnceLock};

use wirefs_proto::nfs4::{Stateid, Time};
use wirefs_store::{self as store, Error, FileId, Handle, Kind, NewAttributes, OwnChange, SetTime};
use wirefs_transport::server::Signal;

use crate::file_state::Intent;
use crate::nfs4::compound::{Compound, Underway};
use crate::nfs4::state::callbacks::{AttributeQuery, Callback, HolderAttributes};
use crate::nfs4::state::issued::key_of;
use crate::nfs4::stop::{Result, Stop};
use crate::recalls::INSPECTION_WAIT;

#[inline]
pub(super) fn await_recalls(c: &mut Compound<'_, '_>, file: FileId, intent: Intent) -> Result {
    let recalled = c.nfs4.files().recall_for(file, Some(c.client()?.id), intent, c.now());
    let Err(signal) = recalled else { return Ok(()) };
    if intent == Intent::Inspect {
        return await_attributes(c, signal);
    }
    Err(c.await_signal(signal, c.caller.request.waiting.limit()))
}

/// Attributes are answered from the disk rather than refused.
pub(super) fn await_attributes(c: &mut Compound<'_, '_>, signal: Signal) -> Result {
    match c.await_signal(signal, INSPECTION_WAIT) {
        Stop::Park if c.caller.request.may_suspend => Err(Stop::Park),
        _ => Ok(()),
    }
}

/// Clears the way for a change of the file's names or attributes. Keep what it returns until the
/// change is made, so that the caller's own write delegation is not recalled for it.
pub(super) fn before_altering(
    c: &mut Compound<'_, '_>,
    file: &Handle,
) -> Result<Option<OwnChange>> {
    if file.kind() != Kind::Regular || !c.nfs4.files().may_restrict(file.fileid(), Intent::Alter) {
        return Ok(None);
    }
    let id = c.identify(*file)?.id;
    clear_the_way(c, file, id)
}

/// The same for whatever a name leads to.
pub(super) fn before_unlinking(
    c: &mut Compound<'_, '_>,
    folder: &Handle,
    name: &[u8],
) -> Result<Option<OwnChange>> {
    if !c.nfs4.files().restricts_any(Intent::Alter) {
        return Ok(None);
    }
    match c.caller.on(folder)?.file_id_of(folder, name) {
        Ok(id) => clear_the_way(c, folder, id),
        Err(Error::WouldBlock) => Err(Stop::Park),
        // The operation itself will say what is wrong.
        Err(_) => Ok(None),
    }
}

fn clear_the_way(c: &mut Compound<'_, '_>, at: &Handle, id: FileId) -> Result<Option<OwnChange>> {
    if !c.caller.on(at)?.options.writable {
        return Ok(None);
    }
    await_recalls(c, id, Intent::Alter)?;
    Ok(c.caller.on(at)?.own_change(id))
}

/// The times that come back with the caller's own delegation may be on their way already, and would
/// undo `new` (RFC 9754 §5). So a chosen time waits for them, and so does any change of the times
/// once they are recalled.
pub(super) fn await_own_times(
    c: &mut Compound<'_, '_>,
    file: &Handle,
    new: &NewAttributes,
    stateid: Stateid,
) -> Result {
    let times = [new.accessed, new.modified];
    let moves_times = new.size.is_some() || times.iter().any(Option::is_some);
    if !moves_times || !c.nfs4.files().may_restrict(file.fileid(), Intent::Inspect) {
        return Ok(());
    }
    let (id, client, files, now) = (c.identify(*file)?.id, c.client()?, c.nfs4.files(), c.now());
    let is_chosen = times.iter().any(|time| matches!(time, Some(SetTime::To(_))));
    let serial = files.with(id, now, |it| {
        let own = it.delegation_of(client.id).map(|own| own.serial);
        own.filter(|_| is_chosen || it.is_recalled_from(client.id))
    });
    let key = serial.map(|serial| key_of(c.nfs4.state.common.boot, serial));
    // A truncation under the delegation itself could not run once that is back.
    let key = key.filter(|key| new.size.is_none() || *key != stateid.other);
    if !key.is_some_and(|key| client.holdings().delegation(&key).is_ok_and(|it| it.has_times)) {
        return Ok(());
    }
    let recalled = files.recall_for(id, None, Intent::Alter, now);
    recalled.map_err(|signal| c.await_signal(signal, c.caller.request.waiting.limit()))
}

/// Corrects the disk's attributes by what the holder of a write delegation knows (§10.4.3).
#[inline]
pub(super) fn ask_holder(c: &mut Compound<'_, '_>, file: &mut store::Attributes) -> Result {
    if file.kind != Kind::Regular || !c.nfs4.files().may_restrict(file.fileid, Intent::Inspect) {
        return Ok(());
    }
    let (state, own, now) = (&c.nfs4.state, c.client()?.id, c.now());
    let delegation = state.files.with(file.file_id(), now, |it| {
        it.write_delegation().map(|it| (it.holder.id(), it.serial, it.handle))
    });
    let Some((holder, serial, handle)) = delegation.filter(|(holder, ..)| *holder != own) else {
        return Ok(());
    };
    let Some(holder) = state.registry().client(holder) else { return Ok(()) };
    let key = key_of(state.common.boot, serial);
    let terms = holder.holdings().delegation(&key).map(|it| (it.has_times, it.granted_change));
    let Ok((has_times, granted_change)) = terms else { return Ok(()) };
    let query = match c.progress.underway.as_deref() {
        Some(Underway::Asked(query)) => query.clone(),
        _ if !holder.can_be_called() => return Ok(()),
        _ => {
            let (signal, answer) = (Signal::default(), OnceLock::new());
            let query = Arc::new(AttributeQuery { handle, asks_times: has_times, signal, answer });
            holder.with_callbacks(|it| it.offer(Callback::Getattr(query.clone()), now));
            c.progress.underway = Some(Box::new(Underway::Asked(query.clone())));
            query
        }
    };
    let Some(answer) = query.answer.get() else { return await_attributes(c, query.signal.clone()) };
    let Some(HolderAttributes { change, size, accessed, modified }) = *answer else {
        return Ok(());
    };
    if change != granted_change || size != file.size {
        // Each answer about a file with unflushed changes differs from the last.
        file.change = file.change.wrapping_add(1 + u64::from(state.common.new_xid()));
        file.size = size;
    }
    if has_times {
        let stored = |Time { seconds, nanoseconds }| store::Time { seconds, nanoseconds };
        file.accessed = accessed.map_or(file.accessed, stored);
        file.modified = modified.map_or(file.modified, stored);
    }
    Ok(())
}
