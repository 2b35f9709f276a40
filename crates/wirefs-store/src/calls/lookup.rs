//! Going down a name and up a folder, without leaving the export.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use wirefs_sys::Patience;
use wirefs_sys::files::{KernelHandle, open_by_handle, open_without_mounts};

use crate::attributes::{Attributes, FileId};
use crate::context::Context;
use crate::error::{Error, OsResult, Result};
use crate::files::handle::Handle;
use crate::files::identify::{Reached, identify};
use crate::files::name::{Name, PATH_ONLY};
use crate::files::nested;
use crate::files::traits::Medium;
use crate::files::volume::Volume;
use crate::identity::Acting;
use crate::open::file::OpenFile;
use crate::status::{Mount, Status, stat_at, stat_with_mount};
use crate::steps::{opening, rights};

/// How many folders a loop climbs.
const MAX_INLINE_DEPTH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub handle: Handle,
    pub attributes: Attributes,
}

pub(crate) fn lookup(cx: &Context<'_>, folder: &Handle, name: &[u8]) -> Result<Found> {
    let folder = opening::folder(cx, folder)?;
    look_in(cx, &folder, &Name::new(name)?).map_err(|error| match error {
        Error::Os(Errno::NOENT) if !folder.volume.traits.has_posix_rights => {
            opening::describe(cx, &folder).err().unwrap_or(error)
        }
        _ => error,
    })
}

pub(crate) fn file_id_of(cx: &Context<'_>, folder: &Handle, name: &[u8]) -> Result<FileId> {
    let folder = opening::folder(cx, folder)?;
    cx.leave_loop_if(folder.medium() != Medium::Memory)?;
    let status = stat_at(&folder, Name::new(name)?.text(), AtFlags::STATX_DONT_SYNC)?;
    let is_here = folder.volume.mount.holds(&status);
    let device = if is_here { folder.volume.mount } else { Mount::of(&status) }.device;
    Ok(FileId { device, inode: status.stx_ino })
}

/// Makes sure that the caller may search a folder: by its mode and ACL where those decide, and else
/// by becoming the caller for as long as the guard lives.
fn enter_folder(cx: &Context<'_>, folder: &OpenFile) -> Result<Acting> {
    if !folder.volume.traits.has_posix_rights {
        return cx.act_as_caller();
    }
    let may = rights::of_caller(cx, folder, &opening::status(cx, folder, folder)?)?;
    if may.execute { Ok(Acting::default()) } else { Err(Errno::ACCESS.into()) }
}

pub(super) fn look_in(cx: &Context<'_>, folder: &OpenFile, name: &Name) -> Result<Found> {
    cx.leave_loop_if(folder.medium() == Medium::Remote)?;
    opening::make_room(cx, &folder.handle)?;
    let file = open_name(cx, folder, name)?;
    let status = stat_near(folder, &file)?;
    let entry = (folder.handle.fileid(), name.text().to_bytes());
    if folder.volume.mount.holds(&status) {
        return keep_found(cx, Arc::clone(&folder.volume), file, &status, Some(entry));
    }
    cx.leave_loop_if(true)?;
    if let Some(export) = cx.store().catalog.exports.at(&status) {
        let attributes = opening::attributes_of(cx, &*export.own_volume()?, &status);
        return Ok(Found { handle: export.root(), attributes });
    }
    if cx.options.crossmnt || status.stx_mnt_id == folder.volume.mount.id {
        let volume = nested::enter(&cx.resolver(), fcntl_dupfd_cloexec(&file, 0)?)?;
        let status = stat_with_mount(&file)?;
        return keep_found(cx, volume, file, &status, None);
    }
    let covered = open_covered(folder, name).map_err(|errno| match errno {
        Errno::MFILE | Errno::NFILE | Errno::NOMEM => errno,
        _ => Errno::ACCESS,
    })?;
    let status = stat_with_mount(&covered)?;
    keep_found(cx, Arc::clone(&folder.volume), covered, &status, Some(entry))
}

/// A call in a local folder does not wait for a network file system that is mounted there.
fn stat_near(folder: &OpenFile, file: &OwnedFd) -> OsResult<Status> {
    let is_local = folder.medium() != Medium::Remote;
    stat_at(file, c"", if is_local { AtFlags::STATX_DONT_SYNC } else { AtFlags::empty() })
}

fn open_name(cx: &Context<'_>, folder: &OpenFile, name: &Name) -> Result<OwnedFd> {
    let _acting = enter_folder(cx, folder)?;
    if cx.patience == Patience::MayWait {
        return Ok(name.open_in(folder)?);
    }
    let mut limits = ResolveFlags::NO_XDEV;
    limits.set(ResolveFlags::CACHED, folder.medium() != Medium::Memory);
    match fs::openat2(folder, name.text(), PATH_ONLY, Mode::empty(), limits) {
        Err(errno @ (Errno::NOENT | Errno::ACCESS)) => Err(errno.into()),
        opened => opened.map_err(|_| Error::WouldBlock),
    }
}

/// For a caller that may search the folder. Opens nothing but a mount point, so that a long listing
/// does not flush the cache.
pub(super) fn describe_entry(cx: &Context<'_>, folder: &OpenFile, name: &CStr) -> Result<Found> {
    let status = if folder.medium() == Medium::Remote {
        let _acting = cx.act_as_caller()?;
        stat_at(folder, name, AtFlags::empty())?
    } else {
        stat_at(folder, name, AtFlags::STATX_DONT_SYNC)?
    };
    if !folder.volume.mount.holds(&status) {
        return look_in(cx, folder, &Name::new(name.to_bytes())?);
    }
    let handle = identify(&cx.resolver(), in_folder(folder, name, &status))?;
    Ok(Found { handle, attributes: opening::attributes_of(cx, &folder.volume, &status) })
}

pub(super) fn in_folder<'a>(
    folder: &'a OpenFile,
    name: &'a CStr,
    status: &'a Status,
) -> Reached<'a> {
    let entry = Some((folder.handle.fileid(), name.to_bytes()));
    Reached { volume: &folder.volume, status, at: (folder.as_fd(), name), entry }
}

/// Keeps the file open, since a call on it usually follows.
fn keep_found(
    cx: &Context<'_>,
    volume: Arc<Volume>,
    file: OwnedFd,
    status: &Status,
    entry: Option<(u64, &[u8])>,
) -> Result<Found> {
    let at = (file.as_fd(), c"");
    let handle = identify(&cx.resolver(), Reached { volume: &volume, status, at, entry })?;
    let (attributes, table) = (opening::attributes_of(cx, &volume, status), &cx.store().open);
    if table.get(&handle).is_none() {
        table.keep(cx.export, (handle, volume), (file, false))?;
    }
    Ok(Found { handle, attributes })
}

pub(crate) fn parent(cx: &Context<'_>, handle: &Handle) -> Result<Option<Found>> {
    let folder = opening::folder(cx, handle)?;
    if *handle == cx.export.root() {
        return Ok(None);
    }
    cx.leave_loop_if(handle.volume() != 0)?;
    opening::status(cx, &folder, &folder)?;
    opening::make_room(cx, handle)?;
    let parent = {
        let _acting = enter_folder(cx, &folder)?;
        open_parent(&folder)?
    };
    let status = stat_with_mount(&parent)?;
    let volume = volume_around(cx, &parent, &status)?;
    keep_found(cx, volume, parent, &status, None).map(Some)
}

/// Climbs from a folder to the export's root, which proves that it lies within the export, and
/// passes the root of its volume on the way.
fn volume_around(cx: &Context<'_>, folder: &OwnedFd, status: &Status) -> Result<Arc<Volume>> {
    let (own, mount) = (cx.export.own_volume()?, Mount::of(status));
    let (mut here, mut status) = (fcntl_dupfd_cloexec(folder, 0)?, *status);
    let (mut nested_root, mut depth) = (None, 0);
    while !own.starts_at(&status) {
        // On a loop the folder is in the export's own volume, so what lies above that is outside.
        cx.leave_loop_if(Mount::of(&status) != own.mount || depth == MAX_INLINE_DEPTH)?;
        let above = open_parent(&here)?;
        let above_status = stat_with_mount(&above)?;
        if (Mount::of(&above_status), above_status.stx_ino) == (Mount::of(&status), status.stx_ino)
        {
            return Err(Error::Stale);
        }
        let left = std::mem::replace(&mut here, above);
        if nested_root.is_none() && Mount::of(&above_status) != mount {
            nested_root = Some(left);
        }
        (status, depth) = (above_status, depth + 1);
    }
    nested_root.map_or(Ok(own), |root| nested::enter(&cx.resolver(), root))
}

fn open_parent(folder: impl AsFd) -> OsResult<OwnedFd> {
    fs::openat(folder, c"..", PATH_ONLY, Mode::empty())
}

/// What lies under a mount point. Only root can reach it, and only by handle.
fn open_covered(folder: &OpenFile, name: &Name) -> OsResult<OwnedFd> {
    if !folder.volume.traits.opens_by_handle {
        return Err(Errno::ACCESS);
    }
    let bare = open_without_mounts(folder.as_fd())?;
    let covered = KernelHandle::of(bare.as_fd(), name.text(), false)?;
    open_by_handle(folder.volume.root.as_fd(), &covered, OFlags::PATH)
}
