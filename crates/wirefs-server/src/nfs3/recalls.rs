//! NFSv3 has no state, but its calls must still wait for NFSv4 clients to return delegations.

use wirefs_proto::nfs3::{self, CreateArgs, CreateHow, Place, Procedure, RenameArgs};
use wirefs_store::{Error, FileId};

use super::{Done, Stop, arguments, enter, handle};
use crate::file_state::Intent;
use crate::request::Request;

/// Succeeds once no delegation forbids the call.
#[inline]
pub(super) fn clear_the_way(request: &mut Request<'_>) -> Done {
    // Every delegation restricts this.
    if !request.waiting.files.restricts_any(Intent::Alter) {
        return Ok(());
    }
    // NFSACL's GETACL and SETACL have the numbers of GETATTR and SETATTR, and need the same.
    let Some(procedure) = Procedure::from_wire(request.header.procedure) else { return Ok(()) };
    match procedure {
        Procedure::Getattr | Procedure::Access => for_handle(request, Intent::Inspect),
        Procedure::Read => for_handle(request, Intent::Read),
        Procedure::Write | Procedure::Setattr => for_handle(request, Intent::Write),
        Procedure::Link => for_handle(request, Intent::Alter),
        Procedure::Remove => for_name(request, arguments(request)?),
        Procedure::Rename => {
            let RenameArgs { from, to } = arguments(request)?;
            for_name(request, from).and_then(|()| for_name(request, to))
        }
        Procedure::Create => match arguments(request)? {
            CreateArgs { place, how: CreateHow::Unchecked(_) } => for_name(request, place),
            _ => Ok(()),
        },
        _ => Ok(()),
    }
}

/// For a call whose arguments begin with the file's handle.
fn for_handle(request: &mut Request<'_>, intent: Intent) -> Done {
    let wire: nfs3::Handle<'_> = arguments(request)?;
    if !request.waiting.files.may_restrict(handle(wire)?.fileid(), intent) {
        return Ok(());
    }
    let (store, file) = enter(request, wire)?;
    if matches!(intent, Intent::Write | Intent::Alter) && !store.options.writable {
        return Ok(());
    }
    let file = store.file_id(&file)?;
    for_file(request, file, intent)
}

fn for_name(request: &mut Request<'_>, place: Place<'_>) -> Done {
    let (store, folder) = enter(request, place.directory)?;
    match store.file_id_of(&folder, place.name) {
        Ok(file) if store.options.writable => for_file(request, file, Intent::Alter),
        Err(error @ Error::WouldBlock) => Err(error.into()),
        // The procedure itself will say what is wrong.
        _ => Ok(()),
    }
}

pub(super) fn for_file(request: &mut Request<'_>, file: FileId, intent: Intent) -> Done {
    request.waiting.for_recalls(file, None, intent).map_err(Stop::from)
}
