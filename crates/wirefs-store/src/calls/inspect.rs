//! Calls that only look at a file or its file system, and those that open and close it.

use rustix::fs;
use rustix::io::Errno;

use crate::attributes::{Attributes, FileId, Kind};
use crate::context::Context;
use crate::error::Result;
use crate::files::handle::Handle;
use crate::files::nested;
use crate::files::traits::Medium;
use crate::files::volume::Limits;
use crate::open::file::Direction;
use crate::rights::Access;
use crate::steps::mutation::MAX_INLINE_BYTES;
use crate::steps::{opening, permission, rights};

/// `free` counts what is reserved for root, and `available` does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub available_bytes: u64,
    pub total_files: u64,
    pub free_files: u64,
    pub available_files: u64,
}

pub(crate) fn attributes(cx: &Context<'_>, file: &Handle) -> Result<Attributes> {
    let file = opening::file(cx, file)?;
    opening::describe_through(cx, &file, &file)
}

#[inline]
pub(crate) fn file_id(cx: &Context<'_>, file: &Handle) -> Result<FileId> {
    opening::check_export(cx, file)?;
    match file.volume() {
        0 => Ok(FileId { device: cx.export.mount.device, inode: file.fileid() }),
        number => Ok(nested::volume(&cx.resolver(), number)?.file_id(file.fileid())),
    }
}

pub(crate) fn access(cx: &Context<'_>, file: &Handle) -> Result<(Access, Attributes)> {
    let file = opening::file(cx, file)?;
    let status = opening::status(cx, &file, &file)?;
    let mut access = rights::of_caller(cx, &file, &status)?;
    // A device, socket or FIFO is written on the client, so a read-only export allows that.
    if matches!(status.kind(), Kind::Regular | Kind::Directory | Kind::Symlink) {
        access.write = access.write && cx.options.writable && !file.volume.is_read_only();
    }
    Ok((access, opening::attributes_of(cx, &file.volume, &status)))
}

pub(crate) fn check_open(cx: &Context<'_>, file: &Handle, read: bool, write: bool) -> Result<()> {
    let file = opening::regular(cx, file)?;
    // A hold keeps only what is in the table. This thread may still know a file that has just left.
    opening::from_table(cx, &file.handle)?;
    let status = opening::status(cx, &file, &file)?;
    if read {
        permission::check_allowed(cx, &file, &status, Direction::Read)?;
    }
    if write {
        permission::check_writable(cx)?;
        if file.volume.is_read_only() {
            return Err(Errno::ROFS.into());
        }
        permission::check_allowed(cx, &file, &status, Direction::Write)?;
        // Only an open shows that the file is running, and the client hears of no later error.
        opening::data(cx, &file, Direction::Write)?;
    }
    Ok(())
}

pub(crate) fn prepare_close(cx: &Context<'_>, handle: &Handle) -> Result<()> {
    let table = &cx.store().open;
    let Some(file) = table.get(handle).filter(|it| it.opened(Direction::Write).is_some()) else {
        return Ok(());
    };
    let status = opening::status(cx, &file, &file)?;
    if status.stx_mode & 0o111 != 0 && status.stx_nlink > 0 && table.holds_on(handle) <= 1 {
        let is_large = status.stx_blocks > MAX_INLINE_BYTES / 512;
        cx.leave_loop_if(is_large || !cx.resolver().names_are_in_memory(&file.volume))?;
        drop(file);
        table.close_now(handle, 1);
    }
    Ok(())
}

pub(crate) fn read_link(cx: &Context<'_>, link: &Handle) -> Result<(Vec<u8>, Attributes)> {
    let file = opening::file(cx, link)?;
    if link.kind() != Kind::Symlink {
        return Err(Errno::INVAL.into());
    }
    cx.leave_loop_if(file.medium() != Medium::Memory)?;
    let target = fs::readlinkat(&file, c"", Vec::new())?;
    Ok((target.into_bytes(), opening::describe(cx, &file)?))
}

pub(crate) fn space(cx: &Context<'_>, file: &Handle) -> Result<Space> {
    let file = opening::file(cx, file)?;
    cx.leave_loop_if(file.medium() != Medium::Memory)?;
    let status = fs::fstatvfs(&file)?;
    let bytes = |blocks: u64| blocks.saturating_mul(status.f_frsize);
    Ok(Space {
        total_bytes: bytes(status.f_blocks),
        free_bytes: bytes(status.f_bfree),
        available_bytes: bytes(status.f_bavail),
        total_files: status.f_files,
        free_files: status.f_ffree,
        available_files: status.f_favail,
    })
}

pub(crate) fn limits(cx: &Context<'_>, file: &Handle) -> Result<Limits> {
    let file = opening::file(cx, file)?;
    if let Some(limits) = file.volume.limits.get() {
        return Ok(*limits);
    }
    cx.leave_loop_if(file.medium() != Medium::Memory)?;
    Ok(file.volume.find_limits()?)
}
