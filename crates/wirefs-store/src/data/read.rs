//! Reading.

use std::os::fd::AsFd;
use std::sync::Arc;

use wirefs_sys::Patience;

use super::direct::read_directly;
use super::io::{read_all, read_cached};
use super::read_ahead::Route;
use crate::attributes::Attributes;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::files::handle::Handle;
use crate::files::traits::Medium;
use crate::open::file::Direction;
use crate::open::thread_files::{Authorised, ThreadFile};
use crate::steps::{opening, permission};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Read {
    pub count: usize,
    pub eof: bool,
    /// Present if asked for.
    pub attributes: Option<Attributes>,
}

/// A range of a file that is all in memory, and never empty. The file can still shrink before the
/// range is sent.
pub struct Resident {
    pub file: Arc<dyn AsFd + Send + Sync>,
    pub offset: u64,
    pub length: usize,
    pub eof: bool,
    pub attributes: Attributes,
}

pub(crate) fn read(
    cx: &Context<'_>,
    file: &Handle,
    offset: u64,
    buffer: &mut [u8],
    attributes: bool,
) -> Result<Read> {
    let granted = permission::authorise(cx, file, Direction::Read)?;
    let view = &*granted.view;
    let room = (i64::MAX as u64).saturating_sub(offset);
    let wanted = buffer.len().min(room as usize);
    let buffer = &mut buffer[..wanted];
    let count = match cx.patience {
        _ if view.file.medium() == Medium::Memory => read_all(view, offset, buffer)?,
        Patience::Inline
            if covers_marker(view, offset, wanted as u64)
                || needs_disk(&granted, offset, wanted as u64)
                || granted.may_read_directly(offset, buffer) =>
        {
            return Err(Error::WouldBlock);
        }
        Patience::Inline => read_cached(view, offset, buffer)?,
        Patience::MayWait => read_from_disk(cx, &granted, offset, buffer)?,
    };
    let end = offset + count as u64;
    // Well inside the file, its size need not be asked for. If it has just shrunk to end right
    // here, the client learns that from its next read.
    if !attributes && count == wanted && end < granted.recent_size {
        return Ok(Read { count, eof: false, attributes: None });
    }
    let now = opening::describe_through(cx, &view.file, view)?;
    // On a disk, a short read that is not at the end met a page that is not in memory.
    cx.leave_loop_if(count < wanted && end < now.size)?;
    let eof = end >= now.size || (count == 0 && wanted > 0);
    Ok(Read { count, eof, attributes: attributes.then_some(now) })
}

pub(crate) fn resident(
    cx: &Context<'_>,
    file: &Handle,
    offset: u64,
    length: usize,
) -> Result<Option<Resident>> {
    let view = permission::authorise(cx, file, Direction::Read)?.view;
    let in_memory = view.file.medium() == Medium::Memory;
    if !in_memory && !view.file.volume.traits.shows_cache {
        return Ok(None);
    }
    let attributes = opening::describe_through(cx, &view.file, &*view)?;
    let length = attributes.size.saturating_sub(offset).min(length as u64);
    if length == 0 || !(in_memory || is_cached(&view, offset, length)) {
        return Ok(None);
    }
    if covers_marker(&view, offset, length) {
        cx.leave_loop_if(true)?;
        view.read_ahead(offset..offset + length, attributes.size, Route::ThroughCache);
    }
    let eof = offset + length == attributes.size;
    Ok(Some(Resident { file: view, offset, length: length as usize, eof, attributes }))
}

fn read_from_disk(
    cx: &Context<'_>,
    file: &Authorised,
    offset: u64,
    buffer: &mut [u8],
) -> Result<usize> {
    let (view, length) = (&file.view, buffer.len() as u64);
    let waiting = file.may_read_directly(offset, buffer).then(|| view.wait_for(length));
    let (mut count, wanted) = match &waiting {
        Some(waiting) if waiting.is_deep => (0, Route::Direct),
        Some(_) => (0, Route::ThroughCache),
        None if needs_disk(file, offset, length) => (0, Route::ThroughCache),
        None => (read_cached(view, offset, buffer).unwrap_or(0), Route::ThroughCache),
    };
    let is_missing = count < buffer.len() && offset + (count as u64) < file.recent_size;
    if view.file.volume.traits.shows_cache
        && (is_missing || covers_marker(view, offset, length))
        && view.read_ahead(offset..offset + length, file.recent_size, wanted) == Route::Direct
    {
        count = read_directly(cx, view, offset, buffer);
    }
    Ok(count + read_all(view, offset + count as u64, &mut buffer[count..])?)
}

#[inline]
fn covers_marker(view: &ThreadFile, offset: u64, length: u64) -> bool {
    view.file
        .streams
        .get()
        .is_some_and(|streams| streams.markers_in(&(offset..offset + length)).next().is_some())
}

#[inline]
fn needs_disk(file: &Authorised, offset: u64, length: u64) -> bool {
    file.view.needs_disk(&(offset..file.recent_size.min(offset + length)))
}

fn is_cached(view: &ThreadFile, offset: u64, length: u64) -> bool {
    // Pages that the disk is still filling count as held, and it fills the last one last.
    view.holds_in_memory(&(offset..offset + length))
        && read_cached(view, offset + length - 1, &mut [0]) == Ok(1)
}
