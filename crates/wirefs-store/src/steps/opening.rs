//! From a handle to an open file, its attributes and its descriptors.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::Errno;
use wirefs_sys::Patience;

use crate::attributes::{Attributes, Kind};
use crate::clock::now_ms;
use crate::context::Context;
use crate::error::{Error, OsResult, Result};
use crate::files::handle::Handle;
use crate::files::name::Name;
use crate::files::traits::Medium;
use crate::files::volume::Volume;
use crate::files::{nested, reopen, route};
use crate::open::descriptor::Descriptor;
use crate::open::file::{Direction, OpenFile};
use crate::open::permit::Permit;
use crate::open::thread_files::FileRef;
use crate::status::{Status, stat};

pub(crate) fn check(cx: &Context<'_>, file: &Handle) -> Result<()> {
    check_export(cx, file)?;
    if cx.cache.files.knows(file) { Ok(()) } else { check_signature(cx, file) }
}

#[inline]
pub(crate) fn check_export(cx: &Context<'_>, file: &Handle) -> Result<()> {
    if file.export() != cx.export.id() {
        return Err(Error::Stale);
    }
    // A reload may be putting the same folder back, and the next call will know.
    if cx.export.is_removed() { Err(Error::Unavailable) } else { Ok(()) }
}

fn check_signature(cx: &Context<'_>, file: &Handle) -> Result<()> {
    let signer = &cx.export.signer;
    if signer.has_signed(file) {
        Ok(())
    } else if !cx.export.is_mount_point() && signer.was_signed_for_a_mount(file) {
        // This is the bare mount point of a disk that has yet to be mounted.
        Err(Error::Unavailable)
    } else {
        Err(Error::Stale)
    }
}

#[inline]
pub(crate) fn check_crossing(cx: &Context<'_>, volume: &Volume) -> Result<()> {
    if volume.needs_crossmnt && !cx.options.crossmnt { Err(Error::Stale) } else { Ok(()) }
}

/// The open file that a handle names.
pub(crate) fn file(cx: &Context<'_>, handle: &Handle) -> Result<FileRef> {
    check_export(cx, handle)?;
    let file = match cx.cache.files.get(handle) {
        Some(file) => file,
        None if handle.kind() == Kind::Directory => {
            cx.cache.files.remember_folder(from_table(cx, handle)?)
        }
        None => FileRef::Shared(from_table(cx, handle)?),
    };
    check_crossing(cx, &file.volume)?;
    check_subtree(cx, &file)?;
    Ok(file)
}

pub(crate) fn from_table(cx: &Context<'_>, handle: &Handle) -> Result<Arc<OpenFile>> {
    let (table, resolver) = (&cx.store().open, cx.resolver());
    if let Some(file) = table.get(handle) {
        return Ok(file);
    }
    check_signature(cx, handle)?;
    make_room(cx, handle)?;
    let volume = nested::volume(&resolver, handle.volume())?;
    check_crossing(cx, &volume)?;
    let opened = reopen::reopen(&resolver, &volume, handle)?;
    Ok(table.keep(cx.export, (*handle, volume), (opened, false))?)
}

pub(crate) fn folder(cx: &Context<'_>, handle: &Handle) -> Result<FileRef> {
    let folder = file(cx, handle)?;
    match handle.kind() {
        Kind::Directory => Ok(folder),
        other => Err(Error::NotDirectory(other)),
    }
}

pub(crate) fn regular(cx: &Context<'_>, handle: &Handle) -> Result<FileRef> {
    let regular = file(cx, handle)?;
    match handle.kind() {
        Kind::Regular => Ok(regular),
        other => Err(Error::NotRegular(other)),
    }
}

/// exports(5): the file lies within the export, and the caller may search each folder on the way.
#[inline]
pub(crate) fn check_subtree(cx: &Context<'_>, file: &OpenFile) -> Result<()> {
    if cx.options.subtree_check { check_route(cx, file) } else { Ok(()) }
}

fn check_route(cx: &Context<'_>, file: &OpenFile) -> Result<()> {
    let (reached_by, now) = (&file.rights.reached_by, now_ms());
    if file.handle.fileid() == file.volume.root_fileid
        || reached_by.lock().find(cx.identity, 0, now).is_some()
    {
        return Ok(());
    }
    // A removed file that is held lies nowhere.
    if file.volume.has_removed(&status(cx, file, file)?) {
        return Ok(());
    }
    let found = reopen::locate_open(&cx.resolver(), &file.volume, &file.handle, file)?;
    let (_acting, mut reached) = (cx.act_as_caller()?, None::<OwnedFd>);
    for name in route::names_of(&found.route) {
        let next = Name::new(name)?.open_in(reached.as_ref().unwrap_or(&file.volume.root));
        reached = Some(next.map_err(|errno| match errno {
            // Renamed a moment ago.
            Errno::NOENT | Errno::NOTDIR => Error::Unavailable,
            other => other.into(),
        })?);
    }
    reached_by.lock().add(Permit::new(cx.identity, 0, now));
    Ok(())
}

/// Call before opening a descriptor for the cache, on the volume of `near`.
pub(crate) fn make_room(cx: &Context<'_>, near: &Handle) -> Result<()> {
    let table = &cx.store().open;
    if table.descriptors.cached.is_full() {
        cx.leave_loop_if(true)?;
        table.make_room(near.fsid());
    }
    Ok(())
}

/// The status of a file that still exists, `through` a descriptor that other threads may not share.
#[inline]
pub(crate) fn status(cx: &Context<'_>, file: &OpenFile, through: impl AsFd) -> Result<Status> {
    cx.leave_loop_if(file.medium() == Medium::Remote)?;
    Ok(status_waiting(cx, file, through)?)
}

#[inline]
pub(super) fn status_waiting(
    cx: &Context<'_>,
    file: &OpenFile,
    through: impl AsFd,
) -> OsResult<Status> {
    match stat(through) {
        // FUSE file systems that work by path say this of a removed file.
        Err(Errno::NOENT) => Err(Errno::STALE),
        Ok(status) if file.volume.has_removed(&status) && !cx.store().open.keeps_removed(file) => {
            Err(Errno::STALE)
        }
        status => status,
    }
}

/// The present attributes of a file that still exists.
pub(crate) fn describe(cx: &Context<'_>, file: &OpenFile) -> Result<Attributes> {
    describe_through(cx, file, file)
}

#[inline]
pub(crate) fn describe_through(
    cx: &Context<'_>,
    file: &OpenFile,
    through: impl AsFd,
) -> Result<Attributes> {
    Ok(attributes_of(cx, &file.volume, &status(cx, file, through)?))
}

pub(crate) fn attributes_of(cx: &Context<'_>, volume: &Volume, status: &Status) -> Attributes {
    let inode = volume.file_id(status.stx_ino);
    let change = cx.store().changes.counter(inode, status, volume.traits.has_fine_ctime);
    Attributes::new(status, volume.mount.device, volume.fsid, change)
}

/// The shared descriptor for reading or writing a regular file, or for syncing a folder.
pub(crate) fn data<'f>(
    cx: &Context<'_>,
    file: &'f OpenFile,
    direction: Direction,
) -> Result<&'f Arc<Descriptor>> {
    if let Some(opened) = file.opened(direction) {
        return Ok(opened);
    }
    make_room(cx, &file.handle)?;
    let opened = open_as_server(cx, file, direction.flags())?;
    Ok(file.set_opened(direction, cx.store().open.descriptors.cached.count(opened)))
}

/// Opens a regular file or a folder whatever its mode, as far as the server can.
pub(crate) fn open_as_server(cx: &Context<'_>, file: &OpenFile, flags: OFlags) -> Result<OwnedFd> {
    if cx.patience == Patience::MayWait {
        return Ok(open_waiting(cx, file, flags)?);
    }
    // Opening for writing may read the owner's quota from the disk.
    let is_quick = match file.medium() {
        Medium::Memory => true,
        Medium::Disk => !flags.intersects(OFlags::WRONLY | OFlags::RDWR),
        Medium::Remote => false,
    };
    cx.leave_loop_if(!is_quick)?;
    // Or the open would wait for a local program's lease.
    match open_again(cx, file, flags | OFlags::NONBLOCK) {
        Err(Errno::AGAIN | Errno::ACCESS) => Err(Error::WouldBlock),
        opened => Ok(opened?),
    }
}

pub(super) fn open_waiting(cx: &Context<'_>, file: &OpenFile, flags: OFlags) -> OsResult<OwnedFd> {
    let store = cx.store();
    match open_again(cx, file, flags) {
        // A network file system may trust the caller more than it trusts root.
        Err(Errno::ACCESS) if store.user.is_root() => {
            let _acting = store.user.act_as(cx.identity)?;
            open_again(cx, file, flags)
        }
        Err(Errno::ACCESS) => open_own_file(cx, file, flags),
        opened => opened,
    }
}

/// Every descriptor of a file's data comes from here. The kernel's handle is the shorter way, while the inode is in memory and has a name.
pub(crate) fn open_again(cx: &Context<'_>, file: &OpenFile, flags: OFlags) -> OsResult<OwnedFd> {
    if let Some(leased) = cx.store().leases.descriptor_for(file.id(), Some(&file.handle)) {
        // The one description that a write lease allows goes through the cache.
        return if flags.contains(OFlags::DIRECT) { Err(Errno::INVAL) } else { leased };
    }
    if file.volume.traits.has_posix_rights
        && let Ok(opened) = reopen::by_kernel(&file.volume, &file.handle, flags)
    {
        return Ok(opened);
    }
    cx.store().catalog.proc.reopen(file, flags)
}

/// An ordinary user gets past the mode of a file of their own only by widening it for a moment.
fn open_own_file(cx: &Context<'_>, file: &OpenFile, flags: OFlags) -> OsResult<OwnedFd> {
    let needed = match flags & OFlags::ACCMODE {
        OFlags::RDONLY => 0o400,
        OFlags::WRONLY => 0o200,
        _ => 0o600,
    };
    let proc = &cx.store().catalog.proc;
    let _alone = file.rights.changing.lock();
    let mode = stat(file)?.stx_mode.into();
    proc.set_mode(file, mode | needed).map_err(|_| Errno::ACCESS)?;
    let opened = open_again(cx, file, flags);
    proc.set_mode(file, mode)?;
    opened
}
