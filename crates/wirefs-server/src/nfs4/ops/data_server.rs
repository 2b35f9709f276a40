//! What a data server does differently (RFC 8881 §13.6, §13.9, §13.11).
//!
//! It never saw the client's stateids. A signed handle stands in for them, and the export's rules
//! and the caller's rights are checked as anywhere else.

use wirefs_proto::nfs4::{Op, Stateid, Status, share};
use wirefs_store::Handle;

use crate::cluster::View;
use crate::nfs4::compound::{Compound, regular};
use crate::nfs4::data_handle::DataHandle;
use crate::nfs4::namespace::Node;
use crate::nfs4::stop::{Result, fail};

#[inline]
pub fn is_for_data_server(op: Op) -> bool {
    use Op::*;
    matches!(op, Sequence | PutFh | Read | Write | Commit | BackchannelCtl | ReclaimComplete)
        || matches!(op, SecinfoNoName | Illegal)
        || super::needs_no_session(op)
}

#[inline]
pub(super) fn put_handle(c: &mut Compound<'_, '_>, bytes: &[u8]) -> Result {
    let handle = DataHandle::from_bytes(bytes)?;
    c.progress.grant = Some(handle.verify(&c.caller.on(&handle.file)?)?);
    c.move_to(Node::Real(handle.file));
    Ok(())
}

/// The current file, if its layout still allows `access`. A suspended call comes here again.
#[inline]
pub(super) fn file_for(
    c: &mut Compound<'_, '_>,
    view: &View,
    access: u32,
    stateid: Stateid,
) -> Result<Handle> {
    let (file, grant) =
        (regular(c.progress.current)?, c.progress.grant.ok_or(Status::NoFileHandle)?);
    let fence = view.fence(&mut c.seen.fence);
    if stateid == Stateid::ANONYMOUS || stateid == Stateid::READ_BYPASS {
        fail(Status::BadStateid)
    } else if !fence.is_some_and(|fence| fence.admits(grant.generation, grant.grantee))
        || access == share::WRITE && !grant.may_write
    {
        fail(Status::PnfsNoLayout)
    } else {
        Ok(file)
    }
}
