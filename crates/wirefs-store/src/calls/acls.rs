//! Reading and setting POSIX ACLs.

use std::sync::atomic::Ordering::Release;

use rustix::fs::{self, XattrFlags};
use rustix::io::Errno;

use crate::acl::{self, ACCESS_ACL, AclEntry, DEFAULT_ACL};
use crate::attributes::{Attributes, Change, Kind, SET_ID};
use crate::context::Context;
use crate::error::Result;
use crate::files::handle::Handle;
use crate::files::proc::path_through_proc;
use crate::files::traits::Medium;
use crate::steps::mutation::{Needs, mutate};
use crate::steps::{opening, permission, rights};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Acls {
    /// That of the mode, if the file has none.
    pub access: Vec<AclEntry>,
    /// What a folder hands down. Empty if nothing.
    pub default: Vec<AclEntry>,
}

pub(crate) fn acls(cx: &Context<'_>, file: &Handle) -> Result<(Acls, Attributes)> {
    let file = opening::file(cx, file)?;
    let status = opening::status(cx, &file, &file)?;
    let attributes = opening::attributes_of(cx, &file.volume, &status);
    let mut access: Vec<_> = acl::entries(&rights::acl_of(cx, &file, &status)?).collect();
    if access.is_empty() {
        access = AclEntry::of_mode(attributes.mode);
    }
    let mut default = Vec::new();
    if attributes.kind == Kind::Directory {
        cx.leave_loop_if(file.medium() != Medium::Memory)?;
        default.extend(acl::entries(&rights::read_acl(&file, DEFAULT_ACL)?));
    }
    Ok((Acls { access, default }, attributes))
}

pub(crate) fn set_acls(
    cx: &Context<'_>,
    file: &Handle,
    access: Option<&[AclEntry]>,
    default: Option<&[AclEntry]>,
) -> Result<Change> {
    let file = opening::file(cx, file)?;
    permission::check_writable(cx)?;
    let before = opening::describe(cx, &file)?;
    let default = default.filter(|it| before.kind == Kind::Directory || !it.is_empty());
    if default.is_some() && before.kind != Kind::Directory {
        return Err(Errno::ACCESS.into());
    }
    let path = path_through_proc(&file);
    let set = |name, entries: Option<&[AclEntry]>| match entries {
        None => Ok(()),
        Some([]) => match fs::removexattr(&path, name) {
            Err(Errno::NODATA) => Ok(()),
            removed => removed,
        },
        Some(entries) => fs::setxattr(&path, name, &acl::value(entries), XattrFlags::empty()),
    };
    let needs = Needs { is_set_id: before.mode & SET_ID != 0, ..Needs::default() };
    mutate(cx, &file, needs, |mutation| {
        let outcome = mutation.as_caller(|| {
            let _alone = file.rights.changing.lock();
            set(ACCESS_ACL, access).and_then(|()| set(DEFAULT_ACL, default))
        });
        file.rights.version.fetch_add(1, Release);
        outcome.inspect_err(|_| mutation.note_change(&file))?;
        mutation.finish(&file, before)
    })
}
