//! Leasing a file, so that a client may cache it.

use std::sync::Arc;

use rustix::fs::{AtFlags, OFlags};
use rustix::io::fcntl_dupfd_cloexec;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::files::handle::Handle;
use crate::files::name::Name;
use crate::files::proc::path_through_proc;
use crate::files::traits::Medium;
use crate::open::file::{Direction, OpenFile};
use crate::open::leases::{Candidate, Lease, LeaseKind};
use crate::status::{stat, stat_at};
use crate::steps::opening;

pub(crate) fn lease(
    cx: &Context<'_>,
    handle: &Handle,
    kind: LeaseKind,
    found_as: Option<(&Handle, &[u8])>,
) -> Result<Option<Arc<Lease>>> {
    let leased = share_or_take(cx, handle, kind).and_then(|lease| match lease {
        // What happened before the watch began is not reported.
        Some(lease) if is_in_place(cx, handle, found_as)? => Ok(Some(lease)),
        _ => Ok(None),
    });
    leased.or_else(|error| if error == Error::WouldBlock { Err(error) } else { Ok(None) })
}

fn share_or_take(cx: &Context<'_>, handle: &Handle, kind: LeaseKind) -> Result<Option<Arc<Lease>>> {
    let (store, mut file) = (cx.store(), opening::regular(cx, handle)?);
    let (id, is_remote, is_exclusive) =
        (file.id(), file.medium() == Medium::Remote, cx.options.exclusive);
    if !cx.options.delegates || (is_remote && !is_exclusive) {
        return Ok(None);
    }
    cx.leave_loop_if(is_remote)?;
    if let Err(shared) = store.leases.check_vacant(id, kind) {
        return Ok(shared);
    } else if store.open.descriptors.leasing.is_full() {
        return Ok(None);
    }
    if is_in_own_way(&file, kind) {
        if file.syncs.is_dirty() || store.open.holds_on(handle) > 1 {
            return Ok(None);
        }
        cx.leave_loop_if(file.medium() != Medium::Memory)?;
        // The file may lose its name before it is opened again, and the caller's OPEN must stand.
        let (anchor, volume) =
            (store.catalog.proc.reopen(&file, OFlags::PATH)?, file.volume.clone());
        drop(file);
        store.open.close_now(handle, 1);
        store.open.keep(cx.export, (*handle, volume), (anchor, false))?;
        file = opening::regular(cx, handle)?;
    }
    let opened = match (kind, file.opened(Direction::Write)) {
        (LeaseKind::Read, _) => fcntl_dupfd_cloexec(opening::data(cx, &file, Direction::Read)?, 0)?,
        (LeaseKind::Write, Some(both_ways)) => fcntl_dupfd_cloexec(both_ways, 0)?,
        (LeaseKind::Write, None) => opening::open_as_server(cx, &file, OFlags::RDWR)?,
    };
    let (path, descriptor) =
        (path_through_proc(&opened), store.open.descriptors.leasing.count(opened));
    let candidate =
        Candidate { file: id, handle: *handle, kind, descriptor, path, is_exclusive, is_remote };
    Ok(store.leases.take(candidate, &store.open))
}

/// Whether our own descriptors would make the kernel refuse. A new file has one for both ways.
fn is_in_own_way(file: &OpenFile, kind: LeaseKind) -> bool {
    match (kind, file.opened(Direction::Read), file.opened(Direction::Write)) {
        (LeaseKind::Read, _, writing) => writing.is_some(),
        (LeaseKind::Write, Some(reading), Some(writing)) => !Arc::ptr_eq(reading, writing),
        (LeaseKind::Write, reading, writing) => reading.or(writing).is_some(),
    }
}

fn is_in_place(
    cx: &Context<'_>,
    handle: &Handle,
    found_as: Option<(&Handle, &[u8])>,
) -> Result<bool> {
    let Some((folder, name)) = found_as else {
        return Ok(stat(&opening::regular(cx, handle)?)?.stx_nlink > 0);
    };
    // The name was looked up a moment ago, so it is in memory.
    let status = stat_at(&opening::folder(cx, folder)?, Name::new(name)?.text(), AtFlags::empty())?;
    Ok(status.stx_ino == handle.fileid())
}
