//! Making and ending client IDs and sessions (RFC 8881 §18.34 to §18.37, §18.50, §18.51).
//!
//! Those that may change the stored client list run on a worker.

use std::sync::Arc;

use wirefs_proto::nfs4::exchange_flags::*;
use wirefs_proto::nfs4::{
    BackchannelArgs, Binding, CreateSessionArgs, Direction, ExchangeIdArgs, ExchangeIdResult,
    Implementation, MAX_OWNER_BYTES, ProtectionAsked, ProtectionGranted, SessionId, Status, Time,
    session_flags,
};

use crate::nfs4::compound::Compound;
use crate::nfs4::service::Role;
use crate::nfs4::stop::{Result, fail};

const EXCHANGE_FLAGS: u32 = SUPP_MOVED_REFER
    | SUPP_MOVED_MIGR
    | BIND_PRINC_STATEID
    | USE_NON_PNFS
    | USE_PNFS_MDS
    | USE_PNFS_DS
    | UPDATE_CONFIRMED;
const SESSION_FLAGS: u32 =
    session_flags::PERSIST | session_flags::CONN_BACK_CHAN | session_flags::CONN_RDMA;

const IMPLEMENTATION: Implementation<'_> = Implementation {
    domain: b"",
    name: concat!("wirefs ", env!("CARGO_PKG_VERSION")).as_bytes(),
    date: Time { seconds: 0, nanoseconds: 0 },
};

pub(super) fn exchange_id(c: &mut Compound<'_, '_>, args: &ExchangeIdArgs<'_>) -> Result {
    c.caller.need_state_folder()?;
    c.caller.check_admitted()?;
    match args.protection {
        _ if args.owner.len() > MAX_OWNER_BYTES => return fail(Status::BadXdr),
        _ if args.owner.is_empty() || args.flags & !EXCHANGE_FLAGS != 0 => {
            return fail(Status::Inval);
        }
        ProtectionAsked::None => {}
        // Both need RPCSEC_GSS.
        ProtectionAsked::MachineCredential { .. } => return fail(Status::Inval),
        ProtectionAsked::Ssv { .. } => return fail(Status::EncrAlgUnsupp),
    }
    let (nfs4, update) = (c.nfs4, args.flags & UPDATE_CONFIRMED != 0);
    let exchanged =
        nfs4.state.registry().exchange_id(args.owner, args.verifier, update, c.sender());
    nfs4.settle();
    let exchanged = exchanged?;
    let role = match nfs4.role {
        Role::Alone => USE_NON_PNFS,
        Role::Metadata(_) => USE_PNFS_MDS,
        Role::Data(_) => USE_PNFS_DS,
    };
    c.put(&ExchangeIdResult {
        client_id: exchanged.client,
        sequence_id: exchanged.sequence_id,
        flags: role | if exchanged.confirmed { CONFIRMED } else { 0 },
        protection: ProtectionGranted::None,
        server_minor_id: 0,
        server_major_id: &nfs4.server_id,
        server_scope: &nfs4.server_id,
        implementation: Some(IMPLEMENTATION),
    });
    Ok(())
}

pub(super) fn create_session(c: &mut Compound<'_, '_>, args: &CreateSessionArgs<'_>) -> Result {
    c.caller.need_state_folder()?;
    c.caller.check_admitted()?;
    if args.flags & !SESSION_FLAGS != 0 {
        return fail(Status::Inval);
    }
    let path = Arc::new(c.call.back_channel());
    let created = c.nfs4.state.registry().create_session(args, path, c.sender());
    c.nfs4.settle();
    c.put(&created?);
    Ok(())
}

/// Without state protection any connection may carry any session's calls, so only the back channel
/// is recorded.
pub(super) fn bind_connection(c: &mut Compound<'_, '_>, args: &Binding) -> Result {
    let mut registry = c.nfs4.state.registry();
    registry.session(&args.session)?;
    if args.direction != Direction::Fore {
        registry.bind_back_channel(&args.session, Arc::new(c.call.back_channel()), c.now())?;
    }
    drop(registry);
    let direction = match args.direction {
        Direction::ForeOrBoth | Direction::BackOrBoth => Direction::BOTH,
        one => one,
    };
    // Linux wants `rdma_mode` false, also over RDMA.
    c.put(&Binding { session: args.session, direction, rdma_mode: false });
    Ok(())
}

pub(super) fn configure_back_channel(
    c: &mut Compound<'_, '_>,
    args: &BackchannelArgs<'_>,
) -> Result {
    let session = &c.slot()?.session;
    session.client.with_callbacks(|callbacks| callbacks.configure(&session.id, args));
    Ok(())
}

pub(super) fn destroy_session(c: &mut Compound<'_, '_>, id: &SessionId) -> Result {
    let is_own = c.slot().is_ok_and(|slot| slot.session.id == *id);
    if is_own && !c.is_last() {
        return fail(Status::NotOnlyOp);
    }
    Ok(c.nfs4.state.registry().destroy_session(id, c.now())?)
}

pub(super) fn destroy_client(c: &mut Compound<'_, '_>, id: u64) -> Result {
    c.caller.need_state_folder()?;
    c.nfs4.state.registry().destroy_client(id)?;
    c.nfs4.settle();
    Ok(())
}

pub(super) fn reclaim_complete(c: &mut Compound<'_, '_>, one_file_system: bool) -> Result {
    if one_file_system {
        // That concerns only a file system that has migrated, and none does.
        return c.node().map(drop);
    }
    c.caller.need_state_folder()?;
    c.nfs4.state.registry().complete_reclaim(c.client()?)?;
    c.nfs4.settle();
    Ok(())
}
