//! The operations. Each appends its result to the reply, after the head that is already there.

mod clients;
mod conflicts;
mod data;
mod data_server;
mod delegations;
mod handles;
mod layouts;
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
use super::service::Role;
use super::stop::{Result, fail};
use crate::watch::Operation as Kind;
pub use data::is_brief_write;
pub use data_server::is_for_data_server;
pub use sequence::free_slot;

/// `rest` is what follows the operation's arguments, which for WRITE is its data.
#[inline]
pub fn execute(
    c: &mut Compound<'_, '_>,
    operation: &Operation<'_>,
    rest: &mut Decoder<'_>,
) -> Result {
    match operation {
        Operation::Access(bits) => metadata::access(c, *bits),
        Operation::Allocate(args) => data::allocate(c, args),
        Operation::BackchannelCtl(args) => clients::configure_back_channel(c, args),
        Operation::BindConnToSession(args) => clients::bind_connection(c, args),
        Operation::Clone(args) => data::clone_range(c, args),
        Operation::Close(args) => open::close(c, args.stateid),
        Operation::Commit(args) => data::commit(c, args),
        Operation::Copy(args) => data::copy(c, args),
        Operation::Create(args) => names::create(c, args),
        Operation::CreateSession(args) => clients::create_session(c, args),
        Operation::Deallocate(args) => data::deallocate(c, args),
        Operation::DelegReturn(stateid) => delegations::give_back(c, *stateid),
        Operation::DestroyClientid(id) => clients::destroy_client(c, *id),
        Operation::DestroySession(id) => clients::destroy_session(c, id),
        Operation::ExchangeId(args) => clients::exchange_id(c, args),
        Operation::FreeStateid(stateid) => stateids::free(c, *stateid),
        Operation::Getattr(wanted) => metadata::getattr(c, *wanted),
        Operation::GetDeviceInfo(args) => layouts::device_info(c, args),
        Operation::GetFh => handles::get_handle(c),
        Operation::GetXattr(name) => xattrs::get_xattr(c, name),
        Operation::LayoutCommit(args) => layouts::commit(c, args),
        Operation::LayoutGet(args) => layouts::get(c, args),
        Operation::LayoutReturn(args) => layouts::give_back(c, args),
        Operation::Link(name) => names::link(c, name),
        Operation::ListXattrs(args) => xattrs::list_xattrs(c, args),
        Operation::Lock(args) => locks::lock(c, args),
        Operation::LockTest(args) => locks::test(c, args),
        Operation::Lookup(name) => handles::lookup(c, name),
        Operation::LookupParent => handles::lookup_parent(c),
        Operation::Nverify(fattr) => metadata::verify(c, fattr, false),
        Operation::Open(args) => open::open(c, args),
        Operation::OpenDowngrade(args) => open::downgrade(c, args),
        Operation::PutFh(handle) if matches!(c.nfs4.role, Role::Data(_)) => {
            data_server::put_handle(c, handle)
        }
        Operation::PutFh(handle) => handles::put_handle(c, handle),
        Operation::PutPubFh | Operation::PutRootFh => handles::put_root(c),
        Operation::Read(args) => data::read(c, args),
        Operation::Readdir(args) => listing::readdir(c, args),
        Operation::Readlink => metadata::readlink(c),
        Operation::ReadPlus(args) => data::read_plus(c, args),
        Operation::ReclaimComplete(one_file_system) => {
            clients::reclaim_complete(c, *one_file_system)
        }
        Operation::Remove(name) => names::remove(c, name),
        Operation::RemoveXattr(name) => xattrs::remove_xattr(c, name),
        Operation::Rename(args) => names::rename(c, args),
        Operation::RestoreFh => handles::restore_handle(c),
        Operation::SaveFh => handles::save_handle(c),
        Operation::Secinfo(name) => handles::secinfo(c, name),
        Operation::SecinfoNoName(style) => handles::secinfo_no_name(c, *style),
        Operation::Seek(args) => data::seek(c, args),
        Operation::Sequence(args) => sequence::sequence(c, args),
        Operation::Setattr(args) => metadata::setattr(c, args),
        Operation::SetXattr(args) => xattrs::set_xattr(c, args),
        Operation::TestStateid(stateids) => stateids::test(c, stateids),
        Operation::Unlock(args) => locks::unlock(c, args),
        Operation::Verify(fattr) => metadata::verify(c, fattr, true),
        Operation::Write(args) => data::write(c, args, rest.bytes(args.length as usize)?),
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
        Close | OpenDowngrade | DelegReturn => Kind::Close,
        Lock | LockTest | Unlock => Kind::Lock,
        Copy | Clone => Kind::Copy,
        GetXattr | SetXattr | ListXattrs | RemoveXattr => Kind::Xattr,
        _ if !is_light => so_far,
        PutFh | PutRootFh | PutPubFh | GetFh | SaveFh | RestoreFh => so_far,
        Commit | LayoutCommit => Kind::Commit,
        Lookup | LookupParent => Kind::Lookup,
        Access => Kind::Access,
        Getattr | Verify | Nverify => Kind::Getattr,
        _ if needs_no_session(op) || matches!(op, Sequence | ReclaimComplete) => Kind::Session,
        _ => Kind::Other,
    }
}
