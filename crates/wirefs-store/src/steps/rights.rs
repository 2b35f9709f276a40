//! What the caller may do with a file.
//!
//! Where a mode and a POSIX ACL are all that counts, the answer is worked out here, which a loop
//! that keeps its credentials can do too. Elsewhere the kernel is asked, as the caller.

use std::ffi::CStr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, StatVfsMountFlags, StatxAttributes};
use rustix::io::Errno;
use wirefs_sys::files::may_access;

use crate::acl::ACCESS_ACL;
use crate::attributes::Kind;
use crate::context::Context;
use crate::error::{OsResult, Result};
use crate::files::proc::path_through_proc;
use crate::files::traits::Medium;
use crate::open::file::OpenFile;
use crate::rights::{Access, Ownership};
use crate::status::Status;

/// The kernel's limit on an attribute (xattr(7)).
const MAX_ACL_BYTES: usize = 64 << 10;

/// With no favour to the owner, and whatever the export's options. `noexec` on the server's own
/// mount does not bind its clients.
pub(crate) fn of_caller(cx: &Context<'_>, file: &OpenFile, status: &Status) -> Result<Access> {
    let mut access = match file.volume.traits.has_posix_rights {
        true => by_mode_and_acl(cx, file, status)?,
        false => by_kernel(cx, file, status)?,
    };
    // NFS has no way to append, so an append-only file takes no write. Such a folder takes names.
    let mut forbidding = StatxAttributes::IMMUTABLE;
    forbidding.set(StatxAttributes::APPEND, status.kind() != Kind::Directory);
    access.write &= !status.has_attribute(forbidding);
    Ok(access)
}

fn by_mode_and_acl(cx: &Context<'_>, file: &OpenFile, status: &Status) -> Result<Access> {
    let user = &cx.store().user;
    let ownership =
        Ownership { uid: status.stx_uid, gid: status.stx_gid, mode: status.stx_mode.into() };
    if user.overrides_modes_for(cx.identity) {
        return Ok(ownership.allows_superuser(status.kind() == Kind::Directory));
    }
    let who = user.effective(cx.identity);
    let acl = if ownership.acl_matters_to(who) { acl_of(cx, file, status)? } else { Vec::new() };
    Ok(ownership.allows(who, &acl))
}

/// Empty if there is none.
pub(crate) fn acl_of(cx: &Context<'_>, file: &OpenFile, status: &Status) -> Result<Vec<u8>> {
    let (known, ctime) = (&file.rights, status.changed().in_nanoseconds());
    if status.kind() == Kind::Symlink || known.no_acl_at.load(Relaxed) == ctime {
        return Ok(Vec::new());
    }
    cx.leave_loop_if(file.medium() != Medium::Memory && !known.acl_is_in_memory.load(Relaxed))?;
    let acl = read_acl(file, ACCESS_ACL)?;
    known.acl_is_in_memory.store(true, Relaxed);
    if acl.is_empty() && status.is_settled() {
        known.no_acl_at.store(ctime, Relaxed);
    }
    Ok(acl)
}

/// Empty if there is none. It may wait for the disk.
pub(crate) fn read_acl(file: &OpenFile, name: &CStr) -> OsResult<Vec<u8>> {
    let read = |room: usize| {
        let mut acl = Vec::with_capacity(room);
        match file.opened_at_all() {
            Some(opened) => fs::fgetxattr(opened, name, spare_capacity(&mut acl)),
            None => fs::getxattr(path_through_proc(file), name, spare_capacity(&mut acl)),
        }?;
        Ok(acl)
    };
    match read(256) {
        Err(Errno::RANGE) => read(MAX_ACL_BYTES),
        Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(Vec::new()),
        acl => acl,
    }
}

fn by_kernel(cx: &Context<'_>, file: &OpenFile, status: &Status) -> Result<Access> {
    let acting = cx.act_as_caller()?;
    let may = |access| match may_access(file.as_fd(), access) {
        Err(Errno::ACCESS | Errno::PERM | Errno::ROFS | Errno::TXTBSY) => Ok(false),
        verdict => verdict.map(|()| true),
    };
    let is_runnable = status.kind() == Kind::Directory || status.stx_mode & 0o111 != 0;
    let mut access = Access {
        read: may(fs::Access::READ_OK)?,
        write: may(fs::Access::WRITE_OK)?,
        execute: is_runnable && may(fs::Access::EXEC_OK)?,
    };
    drop(acting);
    if is_runnable && !access.execute && status.kind() == Kind::Regular {
        cx.leave_loop_if(true)?;
        if fs::fstatvfs(file)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
            access.execute = by_mode_and_acl(cx, file, status)?.execute;
        }
    }
    Ok(access)
}
