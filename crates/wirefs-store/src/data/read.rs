//! Reading.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use wirefs_sys::Patience;

use super::io::{read_all, read_cached};
use super::plan::{Asker, Plan, Started};
use super::route::{self, ReadRoute};
use super::{cluster, direct};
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

pub(crate) fn start(
    cx: &Context<'_>,
    handle: &Handle,
    offset: u64,
    buffer: &mut [u8],
    asker: Asker,
) -> Result<Started<Read>> {
    let room = (i64::MAX as u64).saturating_sub(offset);
    let wanted = buffer.len().min(room as usize);
    let buffer = &mut buffer[..wanted];
    let file = match permission::authorise(cx, handle, Direction::Read) {
        Err(Error::WouldBlock) => cluster::authorised_lately(cx, handle, offset, wanted, asker)?,
        file => file?,
    };
    let (view, request) = (&file.view, offset..offset + wanted as u64);
    let is_on_loop = cx.patience == Patience::Inline;
    if !is_on_loop {
        cluster::share_permit(cx, &file);
    }
    let mut route = route::choose(cx, &file, offset, buffer, asker);
    let mut count = 0;
    if route == ReadRoute::Cache {
        count = read_cached(view, offset, buffer).unwrap_or(0);
        if let Some(read) = conclude(cx, &file, offset, (count, wanted), asker)? {
            return Ok(Started::Done(read));
        }
        route = route::after_miss(cx, &file, &request, asker);
    }
    match route {
        ReadRoute::Memory | ReadRoute::Cache => {}
        ReadRoute::Disk if is_on_loop => {
            return Ok(Started::Planned(Plan::read(file, None, request)));
        }
        ReadRoute::Direct => match direct::open(cx, view, Direction::Read)? {
            Some(opened) if is_on_loop && asker.runs_plans => {
                direct::note_read(&file, offset);
                return Ok(Started::Planned(Plan::read(file, Some(opened), request)));
            }
            _ if is_on_loop => return Err(Error::WouldBlock),
            opened => {
                direct::note_read(&file, offset);
                let plan = Plan::read(file.clone(), opened, request);
                // The usual way reads the rest, and reports any error.
                let result = rustix::io::pread(&plan, &mut *buffer, offset);
                count = plan.check(result.map_err(Into::into)).unwrap_or(0);
            }
        },
        ReadRoute::Disk | ReadRoute::ReadAhead => {
            cx.leave_loop_if(true)?;
            if view.file.volume.traits.shows_cache {
                view.read_ahead(request, file.recent_size);
            }
        }
    }
    count += read_all(view, offset + count as u64, &mut buffer[count..])?;
    let read = conclude(cx, &file, offset, (count, wanted), asker)?;
    // The file had ended there, even if it has grown again since.
    let ended = || {
        let attributes = opening::describe_through(cx, &view.file, &**view)?;
        Ok(Read { count, eof: true, attributes: asker.wants_attributes.then_some(attributes) })
    };
    read.map_or_else(ended, Ok).map(Started::Done)
}

/// `None` if the read has to be made again, on a worker.
pub(crate) fn finish(
    cx: &Context<'_>,
    plan: &Plan,
    result: io::Result<usize>,
    asker: Asker,
) -> Result<Option<Read>> {
    let Some(count) = plan.check(result) else { return Ok(None) };
    match conclude(cx, &plan.file, plan.range.start, (count, plan.length()), asker) {
        Err(Error::WouldBlock) => Ok(None),
        concluded => concluded,
    }
}

/// `None` if fewer bytes were read than wanted, although the file goes on.
#[inline]
fn conclude(
    cx: &Context<'_>,
    file: &Authorised,
    offset: u64,
    (count, wanted): (usize, usize),
    asker: Asker,
) -> Result<Option<Read>> {
    let end = offset + count as u64;
    // Well inside the file, its size need not be asked for. If it has just shrunk to end right
    // here, the client learns that from its next read.
    if !asker.wants_attributes && count == wanted && end < file.recent_size {
        return Ok(Some(Read { count, eof: false, attributes: None }));
    }
    let now = opening::describe_through(cx, &file.view.file, &*file.view)?;
    let (eof, attributes) = (end >= now.size, asker.wants_attributes.then_some(now));
    Ok((eof || count == wanted).then_some(Read { count, eof, attributes }))
}

pub(crate) fn resident(
    cx: &Context<'_>,
    file: &Handle,
    offset: u64,
    length: usize,
) -> Result<Option<Resident>> {
    // A copy may need no worker.
    let Some(Authorised { view, .. }) =
        unless_waiting(permission::authorise(cx, file, Direction::Read))?
    else {
        return Ok(None);
    };
    let in_memory = view.file.medium() == Medium::Memory;
    if !in_memory && !view.file.volume.traits.shows_cache {
        return Ok(None);
    }
    let attributes = opening::describe_through(cx, &view.file, &*view)?;
    let length = attributes.size.saturating_sub(offset).min(length as u64);
    let request = offset..offset + length;
    if length == 0 || !(in_memory || is_cached(&view, offset, length)) {
        return Ok(None);
    }
    if view.covers_marker(&request) {
        cx.leave_loop_if(true)?;
        view.read_ahead(request, attributes.size);
    }
    let eof = offset + length == attributes.size;
    Ok(Some(Resident { file: view, offset, length: length as usize, eof, attributes }))
}

fn unless_waiting<T>(outcome: Result<T>) -> Result<Option<T>> {
    if matches!(outcome, Err(Error::WouldBlock)) { Ok(None) } else { outcome.map(Some) }
}

fn is_cached(view: &ThreadFile, offset: u64, length: u64) -> bool {
    // Pages that the disk is still filling count as held, and it fills the last one last.
    view.holds_in_memory(&(offset..offset + length))
        && read_cached(view, offset + length - 1, &mut [0]) == Ok(1)
}
