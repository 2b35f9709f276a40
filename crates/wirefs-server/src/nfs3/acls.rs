//! GETACL and SETACL, of the NFSACL program.

use wirefs_proto::nfs3::Status;
use wirefs_proto::nfs4::List;
use wirefs_proto::nfsacl::{self, Acls, Entry, GetArgs, GetOk, SetArgs};
use wirefs_store::{AclEntry, AclTag, Attributes};
use wirefs_transport::server::Reply;

use super::convert::post_op;
use super::{Done, Stop, arguments, enter, succeed};
use crate::request::Request;

const ANY_PART: u32 =
    nfsacl::ACCESS | nfsacl::ACCESS_COUNT | nfsacl::DEFAULT | nfsacl::DEFAULT_COUNT;
const INVALID: Stop = Stop::Status(Status::Inval);

pub(super) fn get(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let GetArgs { file, mask } = arguments(request)?;
    if mask & !ANY_PART != 0 {
        return Err(INVALID);
    }
    let (store, file) = enter(request, file)?;
    let (acls, attributes) = store.acls(&file)?;
    let access = to_wire(acls.access, 0, &attributes)?;
    let default = to_wire(acls.default, nfsacl::DEFAULT_TAG, &attributes)?;
    let list = |storage, entries: &[Entry], part| {
        List::new(storage, if mask & part == 0 { &[] } else { entries })
    };
    let (mut access_bytes, mut default_bytes) = Default::default();
    let acls = Acls {
        mask,
        access_count: access.len() as u32,
        access: list(&mut access_bytes, &access, nfsacl::ACCESS),
        default_count: default.len() as u32,
        default: list(&mut default_bytes, &default, nfsacl::DEFAULT),
    };
    succeed(reply, GetOk { attributes: post_op(&attributes), acls })
}

pub(super) fn set(request: &mut Request<'_>, reply: &mut Reply) -> Done {
    let SetArgs { file, acls } = arguments(request)?;
    if acls.mask & !ANY_PART != 0 {
        return Err(INVALID);
    }
    let given = |part, list| (acls.mask & part != 0).then(|| from_wire(list)).transpose();
    let (access, default) =
        (given(nfsacl::ACCESS, acls.access)?, given(nfsacl::DEFAULT, acls.default)?);
    let (store, file) = enter(request, file)?;
    let change = store.set_acls(&file, access.as_deref(), default.as_deref())?;
    succeed(reply, post_op(&change.after))
}

/// On the wire even the ACL of a plain mode has a mask, and the owners' entries have their ids.
fn to_wire(mut acl: Vec<AclEntry>, mark: u32, file: &Attributes) -> Result<Vec<Entry>, Stop> {
    if let [_, group, _] = acl[..] {
        acl.insert(2, AclEntry { tag: AclTag::Mask, ..group });
    }
    if acl.len() > nfsacl::MAX_ENTRIES {
        return Err(INVALID);
    }
    let id = |tag: AclTag| match tag {
        AclTag::Owner => file.uid,
        AclTag::OwningGroup => file.gid,
        _ => tag.id().unwrap_or(0),
    };
    let entry = |AclEntry { tag, bits }| Entry { tag: tag.code() | mark, id: id(tag), bits };
    Ok(acl.into_iter().map(entry).collect())
}

fn from_wire(list: List<'_, Entry>) -> Result<Vec<AclEntry>, Stop> {
    if list.len() > nfsacl::MAX_ENTRIES {
        return Err(INVALID);
    }
    let entry = |Entry { tag, id, bits }| {
        // Solaris sets further bits in a mask.
        Some(AclEntry { tag: AclTag::from_code(tag & !nfsacl::DEFAULT_TAG, id)?, bits: bits & 7 })
    };
    let mut acl: Vec<_> = list.iter().map(entry).collect::<Option<_>>().ok_or(INVALID)?;
    acl.sort_unstable();
    if let [_, group, mask, _] = acl[..]
        && group.tag == AclTag::OwningGroup
        && mask == (AclEntry { tag: AclTag::Mask, ..group })
    {
        acl.remove(2);
    }
    Ok(acl)
}
