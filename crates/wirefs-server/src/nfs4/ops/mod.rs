//! The operations. Each appends its result to the reply, after the head that is already there.

mod clients;
mod data;
mod handles;
mod listing;
mod locks;
mod metadata;
mod names;
mod open;
mod sequence;
mod stateids;
mod xattrs;

use wirefs_proto::nfs4::{Op, Operation, Status};
use wirefs_proto::xdr::Decoder;

use super::compound::Compound;
use super::stop::{Result, fail};
use crate::watch::Operation as Kind;

/// `rest` is what follows the operation's arguments, which for WRITE is its data.
#[inline]
pub fn execute(
    c: &mut Compound<'_, '_>,
    operation: &Operation<'_>,
    rest: &mut Decoder<'_>,
) -> Result {
    match operation {
        Operation::Access(bits) => c.access(*bits),
        Operation::Allocate(args) => c.allocate(args),
        // Nothing is ever sent on a back channel, so its security does not matter.
        Operation::BackchannelCtl(_) => Ok(()),
        Operation::BindConnToSession(args) => c.bind_connection(args),
        Operation::Clone(args) => c.clone_range(args),
        Operation::Close(args) => c.close(args.stateid),
        Operation::Commit(args) => c.commit(args),
        Operation::Copy(args) => c.copy(args),
        Operation::Create(args) => c.create(args),
        Operation::CreateSession(args) => c.create_session(args),
        Operation::Deallocate(args) => c.deallocate(args),
        // No delegation is ever granted.
        Operation::DelegReturn(_) => c.node().and(fail(Status::BadStateid)),
        Operation::DestroyClientid(id) => c.destroy_client(*id),
        Operation::DestroySession(id) => c.destroy_session(id),
        Operation::ExchangeId(args) => c.exchange_id(args),
        Operation::FreeStateid(stateid) => c.free_stateid(*stateid),
        Operation::Getattr(wanted) => c.getattr(*wanted),
        Operation::GetFh => c.get_handle(),
        Operation::GetXattr(name) => c.get_xattr(name),
        Operation::Link(name) => c.link(name),
        Operation::ListXattrs(args) => c.list_xattrs(args),
        Operation::Lock(args) => c.lock(args),
        Operation::LockTest(args) => c.test_lock(args),
        Operation::Lookup(name) => c.lookup(name),
        Operation::LookupParent => c.lookup_parent(),
        Operation::Nverify(fattr) => c.verify(fattr, false),
        Operation::Open(args) => c.open(args),
        Operation::OpenDowngrade(args) => c.downgrade(args),
        Operation::PutFh(handle) => c.put_handle(handle),
        Operation::PutPubFh | Operation::PutRootFh => c.put_root(),
        Operation::Read(args) => c.read(args),
        Operation::Readdir(args) => c.readdir(args),
        Operation::Readlink => c.readlink(),
        Operation::ReadPlus(args) => c.read_plus(args),
        Operation::ReclaimComplete(one_file_system) => c.reclaim_complete(*one_file_system),
        Operation::Remove(name) => c.remove(name),
        Operation::RemoveXattr(name) => c.remove_xattr(name),
        Operation::Rename(args) => c.rename(args),
        Operation::RestoreFh => c.restore_handle(),
        Operation::SaveFh => c.save_handle(),
        Operation::Secinfo(name) => c.secinfo(name),
        Operation::SecinfoNoName(style) => c.secinfo_no_name(*style),
        Operation::Seek(args) => c.seek(args),
        Operation::Sequence(args) => c.sequence(args),
        Operation::Setattr(args) => c.setattr(args),
        Operation::SetXattr(args) => c.set_xattr(args),
        Operation::TestStateid(stateids) => c.test_stateids(stateids),
        Operation::Unlock(args) => c.unlock(args),
        Operation::Verify(fattr) => c.verify(fattr, true),
        Operation::Write(args) => c.write(args, rest.bytes(args.length as usize)?),
        Operation::Other(_) => fail(Status::NotSupp),
    }
}

/// These may stand alone, without a SEQUENCE (RFC 8881 §18.46.3).
#[inline]
pub fn needs_no_session(op: Op) -> bool {
    use Op::*;
    matches!(op, BindConnToSession | CreateSession | DestroyClientid | DestroySession | ExchangeId)
}

#[inline]
pub fn changes_something(op: Op) -> bool {
    use Op::*;
    matches!(op, Allocate | Clone | Copy | Deallocate | Write | Setattr | SetXattr | RemoveXattr)
        || matches!(
            op,
            Create | Link | Remove | Rename | Open | OpenDowngrade | Close | Lock | Unlock
        )
}

/// What a COMPOUND is counted as once `op` has run: its weightiest operation.
#[inline]
pub fn kind(op: Op, so_far: Kind) -> Kind {
    use Op::*;
    let is_light = matches!(so_far, Kind::Other | Kind::Session | Kind::Getattr);
    match op {
        Read | ReadPlus => Kind::Read,
        Write => Kind::Write,
        Create | Link => Kind::Create,
        Remove => Kind::Remove,
        Rename => Kind::Rename,
        Readdir => Kind::Readdir,
        Setattr => Kind::Setattr,
        Open => Kind::Open,
        Close | OpenDowngrade => Kind::Close,
        Lock | LockTest | Unlock => Kind::Lock,
        Copy | Clone => Kind::Copy,
        GetXattr | SetXattr | ListXattrs | RemoveXattr => Kind::Xattr,
        _ if !is_light => so_far,
        PutFh | PutRootFh | PutPubFh | GetFh | SaveFh | RestoreFh => so_far,
        Commit => Kind::Commit,
        Lookup | LookupParent => Kind::Lookup,
        Access => Kind::Access,
        Getattr | Verify | Nverify => Kind::Getattr,
        _ if needs_no_session(op) || matches!(op, Sequence | ReclaimComplete) => Kind::Session,
        _ => Kind::Other,
    }
}
