//! From a handle back to its file: by the kernel, by the table of names, or by a search.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::OFlags;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use wirefs_sys::files::{KernelHandle, open_by_handle};

use super::catalog::Resolver;
use super::handle::{Handle, Proof};
use super::identify::record_gone;
use super::route::{self, Located};
use super::search::{Outcome, search};
use super::traits::Medium;
use super::volume::Volume;
use crate::error::{Error, OsResult, Result};
use crate::status::stat;

/// Opens, as `O_PATH`, the file that an authentic handle names.
pub(crate) fn reopen(resolver: &Resolver<'_>, volume: &Volume, file: &Handle) -> Result<OwnedFd> {
    let opened = match file.proof() {
        Proof::Root if file.fileid() != volume.root_fileid => return Err(Error::Stale),
        Proof::Root => {
            // Even closing a descriptor can wait there.
            resolver.leave_loop_if(volume.traits.medium == Medium::Remote)?;
            return Ok(fcntl_dupfd_cloexec(&volume.root, 0)?);
        }
        Proof::Kernel(..) if volume.traits.opens_by_handle => {
            resolver.leave_loop_if(volume.traits.medium != Medium::Memory)?;
            by_kernel(volume, file, OFlags::PATH).map_err(|errno| match errno {
                Errno::NOENT | Errno::INVAL => Errno::STALE,
                other => other,
            })?
        }
        _ => locate(resolver, volume, file)?.file,
    };
    let status = stat(&opened)?;
    let same = status.stx_ino == file.fileid() && status.kind() == file.kind();
    if same && !volume.has_removed(&status) { Ok(opened) } else { Err(Error::Stale) }
}

/// Fails with `OPNOTSUPP` unless the kernel can open the file by its handle.
pub(crate) fn by_kernel(volume: &Volume, file: &Handle, flags: OFlags) -> OsResult<OwnedFd> {
    match file.proof() {
        Proof::Kernel(format, bytes) if volume.traits.opens_by_handle => {
            open_by_handle(volume.root.as_fd(), &KernelHandle::new(format.into(), bytes)?, flags)
        }
        _ => Err(Errno::OPNOTSUPP),
    }
}

/// Finds an open file's name within its volume. The kernel knows it, unless the file was opened by
/// its handle alone or under a name that has gone.
pub(crate) fn locate_open(
    resolver: &Resolver<'_>,
    volume: &Volume,
    handle: &Handle,
    file: impl AsFd,
) -> Result<Located> {
    resolver.leave_loop_if(!resolver.names_are_in_memory(volume))?;
    let proc = &resolver.catalog.proc;
    if let (Ok(root), Ok(path)) = (proc.path_of(&volume.root), proc.path_of(file))
        && let Ok(within) = path.strip_prefix(root)
        && let Some(found) =
            route::confirm(resolver, volume, within.as_os_str().as_bytes().to_vec(), handle)?
    {
        return Ok(found);
    }
    locate(resolver, volume, handle)
}

fn locate(resolver: &Resolver<'_>, volume: &Volume, file: &Handle) -> Result<Located> {
    resolver.leave_loop_if(!resolver.names_are_in_memory(volume))?;
    let by_table = || match route::recorded(resolver, volume, file)? {
        Some(route) => Ok((route::confirm(resolver, volume, route.clone(), file)?, route)),
        None => Ok::<_, Error>((None, Vec::new())),
    };
    if let (Some(found), _) = by_table()? {
        return Ok(found);
    }
    resolver.leave_loop_if(true)?;
    let _alone = volume.searching.lock();
    let (names, key) = (&resolver.catalog.names, (volume.fsid, file.fileid()));
    let known = names.get(key);
    // The search before ours may have met the same file, or shown that it is gone.
    let route = match by_table()? {
        (Some(found), _) => return Ok(found),
        _ if volume.census.rules_out(file.fileid()) => return Err(Error::Stale),
        (None, route) => route,
    };
    match search(resolver, volume, route::folder_of(&route), file)? {
        Outcome::Found(found) => Ok(found),
        Outcome::Gone => {
            record_gone(names, file, known.as_ref());
            Err(Error::Stale)
        }
        Outcome::NotSeen => Err(Error::Stale),
    }
}
