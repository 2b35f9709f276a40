//! Reading, comparing and setting attributes (RFC 8881 §18.1, §18.7, §18.15, §18.24, §18.30).

use wirefs_proto::nfs4::access::{XATTR_LIST, XATTR_READ, XATTR_WRITE};
use wirefs_proto::nfs4::{AccessResult, Bitmap, Fattr, SetattrArgs, Status, attr, share};
use wirefs_proto::xdr::Encoder;
use wirefs_store::{Access, Acls, Handle, Kind};
use wirefs_transport::server::Placement;

use super::conflicts::{ask_holder, await_own_times, before_altering};
use super::delegations::recall_if_program;
use super::stateids::{file_for, state_on_file};
use crate::access_bits::{self, when};
use crate::nfs4::attributes::{self, Facts};
use crate::nfs4::compound::{Compound, real};
use crate::nfs4::namespace::Node;
use crate::nfs4::stop::{Result, fail};

const XATTR_BITS: u32 = XATTR_READ | XATTR_WRITE | XATTR_LIST;

#[inline]
fn facts_of(c: &mut Compound<'_, '_>, node: Node, wanted: Bitmap) -> Result<Facts> {
    let mut facts = Facts::of(node, wanted, &mut c.caller, c.nfs4)?;
    if wanted.intersects(attributes::KEPT_BY_HOLDER) {
        ask_holder(c, &mut facts.file)?;
    }
    facts.with_owner_names(wanted, c.caller.owners())
}

#[inline]
pub(super) fn getattr(c: &mut Compound<'_, '_>, asked: Bitmap) -> Result {
    let (node, minor_version) = (c.node()?, c.header.minor_version);
    let wanted = attributes::readable(asked, c.nfs4, minor_version)?;
    let facts = facts_of(c, node, wanted)?;
    facts.values(c.nfs4, minor_version).encode_only(wanted, &mut c.reply.encoder());
    Ok(())
}

pub(super) fn verify(c: &mut Compound<'_, '_>, fattr: &Fattr<'_>, expect_same: bool) -> Result {
    let (node, minor_version) = (c.node()?, c.header.minor_version);
    if attributes::readable(fattr.mask, c.nfs4, minor_version)? != fattr.mask {
        return fail(Status::AttrNotSupp);
    } else if fattr.mask.has(attr::RDATTR_ERROR) {
        return fail(Status::Inval);
    }
    let facts = facts_of(c, node, fattr.mask)?;
    let (values, mut actual) = (facts.values(c.nfs4, minor_version), Vec::new());
    values.encode_values(fattr.mask, &mut Encoder::new(&mut actual));
    match (actual == fattr.values, expect_same) {
        (false, true) => fail(Status::NotSame),
        (true, false) => fail(Status::Same),
        _ => Ok(()),
    }
}

pub(super) fn setattr(c: &mut Compound<'_, '_>, args: &SetattrArgs<'_>) -> Result {
    let file = c.target()?;
    let new = attributes::to_set(&args.attributes, c.header.minor_version, c.caller.owners())?;
    let acls = prepare_acls(c, &file, &args.attributes, file.kind())?;
    if args.attributes.mask.has(attr::MODE_UMASK) {
        return fail(Status::Inval);
    }
    if args.attributes.mask.intersects(attributes::DELEGATED_TIMES) {
        let key = state_on_file(c, args.stateid)?.key;
        if !c.client()?.holdings().delegation(&key)?.has_times {
            return fail(Status::Inval);
        }
    } else {
        await_own_times(c, &file, &new, args.stateid)?;
    }
    if new.size.is_some() {
        file_for(c, share::WRITE, args.stateid)?;
    }
    let own = before_altering(c, &file)?;
    c.caller.on(&file)?.set_attributes(&file, &new, None)?;
    if let Some(mode) = new.mode.filter(|_| own.is_some()) {
        recall_if_program(c, file, mode)?;
    }
    set_acls(c, &file, acls)?;
    c.put(&args.attributes.mask);
    Ok(())
}

/// The ACLs among `fattr`, for a file of this `kind` in the export of `near`. They are set after
/// another change, which must not be made twice, so the call moves to a worker first.
pub(super) fn prepare_acls(
    c: &mut Compound<'_, '_>,
    near: &Handle,
    fattr: &Fattr<'_>,
    kind: Kind,
) -> Result<Option<Acls>> {
    let acls = attributes::acls_to_set(fattr, kind, c.caller.owners())?;
    if acls.is_some() {
        let is_kept = c.caller.on(near)?.limits(near)?.acls && kind != Kind::Symlink;
        is_kept.then_some(()).ok_or(Status::AttrNotSupp)?;
        c.caller.need_worker()?;
    }
    Ok(acls)
}

/// Call after setting the mode, which the ACL overrides (§6.4.1.3).
pub(super) fn set_acls(c: &mut Compound<'_, '_>, file: &Handle, acls: Option<Acls>) -> Result {
    if let Some(Acls { access, default }) = acls {
        c.caller.on(file)?.set_acls(file, Some(&access), Some(&default))?;
    }
    Ok(())
}

pub(super) fn access(c: &mut Compound<'_, '_>, asked: u32) -> Result {
    let (kind, may) = match c.node()? {
        Node::Pseudo(_) => (Kind::Directory, Access { read: true, write: false, execute: true }),
        Node::Real(file) => (file.kind(), c.caller.on(&file)?.access(&file)?.0),
    };
    let xattr_bits = when(c.header.minor_version >= 2, XATTR_BITS);
    let supported = asked & (access_bits::supported(kind) | xattr_bits);
    let allowed = access_bits::allowed(kind, may)
        | when(may.read, XATTR_READ | XATTR_LIST)
        | when(may.write, XATTR_WRITE);
    c.put(&AccessResult { supported, allowed: allowed & supported });
    Ok(())
}

pub(super) fn readlink(c: &mut Compound<'_, '_>) -> Result {
    let link = real(c.progress.current, Status::WrongType)?;
    if link.kind() != Kind::Symlink {
        return fail(Status::WrongType);
    }
    let (target, _) = c.caller.on(&link)?.read_link(&link)?;
    let room = c.reply.room(target.len());
    if room.len() < target.len() {
        return fail(Status::RepTooBig);
    }
    room.copy_from_slice(&target);
    c.put(&(target.len() as u32));
    c.note_payload(target.len(), Placement::Direct);
    c.reply.attach_room(target.len(), Placement::Direct);
    Ok(())
}
