//! Letting a caller read or write a regular file.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use rustix::io::Errno;
use wirefs_sys::Patience;

use super::{opening, rights};
use crate::attributes::SET_ID;
use crate::clock::now_ms;
use crate::context::Context;
use crate::error::Result;
use crate::files::handle::Handle;
use crate::files::traits::Medium;
use crate::open::file::{Direction, OpenFile};
use crate::open::permit::Permit;
use crate::open::thread_files::{Authorised, ThreadFile};
use crate::status::Status;

pub(crate) fn check_writable(cx: &Context<'_>) -> Result<()> {
    if cx.options.writable { Ok(()) } else { Err(Errno::ROFS.into()) }
}

/// A regular file, if the caller may read it or write it.
#[inline]
pub(crate) fn authorise(
    cx: &Context<'_>,
    file: &Handle,
    direction: Direction,
) -> Result<Authorised> {
    opening::check_export(cx, file)?;
    let Some(known) = cx.cache.files.authorised(file, direction, cx.identity) else {
        return authorise_anew(cx, file, direction);
    };
    opening::check_crossing(cx, &known.view.file.volume)?;
    opening::check_subtree(cx, &known.view.file)?;
    if direction == Direction::Write {
        check_writable(cx)?;
    }
    Ok(known)
}

#[cold]
fn authorise_anew(cx: &Context<'_>, file: &Handle, direction: Direction) -> Result<Authorised> {
    let file = opening::regular(cx, file)?;
    if direction == Direction::Write {
        check_writable(cx)?;
    }
    let (permit, status) = permit(cx, &file, direction)?;
    let view = match cx.cache.files.view(&file, direction) {
        Some(view) => view,
        None => new_view(cx, &file, direction)?,
    };
    file.touch(now_ms(), direction);
    let is_set_id = u32::from(status.stx_mode) & SET_ID != 0;
    let authorised = Authorised { view, recent_size: status.stx_size, is_set_id };
    cx.cache.files.remember(&authorised, direction, Some(permit));
    Ok(authorised)
}

/// RFC 1813 §4.4: the owner may read and write whatever the mode.
pub(crate) fn permit(
    cx: &Context<'_>,
    file: &OpenFile,
    direction: Direction,
) -> Result<(Permit, Status)> {
    let (version, now) = (file.rights.version.load(Acquire), now_ms());
    let status = opening::status(cx, file, file)?;
    let permit = Permit::new(cx.identity, version, now);
    if [0, status.stx_uid].contains(&cx.store().user.effective(cx.identity).uid()) {
        return Ok((permit, status));
    }
    if file.volume.traits.has_posix_rights {
        return check_allowed(cx, file, &status, direction).map(|()| (permit, status));
    }
    // A loop that cannot ask the kernel as the caller takes a worker's word.
    let shared = &file.rights.permits[direction as usize];
    if cx.patience == Patience::Inline
        && let Some(known) = shared.lock().find(cx.identity, version, now)
    {
        return Ok((known.clone(), status));
    }
    check_allowed(cx, file, &status, direction)?;
    shared.lock().add(permit.clone());
    Ok((permit, status))
}

/// With no favour to the owner. Permission to execute is enough to read (RFC 1813 §4.4).
pub(crate) fn check_allowed(
    cx: &Context<'_>,
    file: &OpenFile,
    status: &Status,
    direction: Direction,
) -> Result<()> {
    let access = rights::of_caller(cx, file, status)?;
    let is_allowed = if direction == Direction::Read { access.read } else { access.write };
    if is_allowed && file.medium() == Medium::Remote && !file.volume.traits.is_cluster {
        // A FUSE daemon may check nothing until the file is opened.
        let _acting = cx.act_as_caller()?;
        cx.store().catalog.proc.reopen(file, direction.flags())?;
    }
    if is_allowed || (direction == Direction::Read && access.execute) {
        Ok(())
    } else {
        Err(Errno::ACCESS.into())
    }
}

fn new_view(
    cx: &Context<'_>,
    file: &Arc<OpenFile>,
    direction: Direction,
) -> Result<Arc<ThreadFile>> {
    let was_open = file.opened(direction).is_some();
    let mut descriptor = Arc::clone(opening::data(cx, file, direction)?);
    let allowance = &cx.store().open.descriptors.cached;
    // Each system call counts a reference on its descriptor. While there is room, every loop but
    // the first gets one of its own, so that the loops do not pass that count around.
    if was_open
        && file.is_cached_by_a_thread()
        && cx.patience == Patience::Inline
        && allowance.in_use() < allowance.limit / 2
        && let Ok(own) = opening::open_as_server(cx, file, direction.flags())
    {
        descriptor = allowance.count(own);
    }
    Ok(Arc::new(ThreadFile { descriptor, file: Arc::clone(file) }))
}
