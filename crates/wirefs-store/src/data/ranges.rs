//! Holes, reserved space, and copies that stay on the server.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, SeekFrom};
use rustix::io::Errno;

use super::io::{read_all, write_all};
use super::write::{Written, check_range, reached};
use crate::attributes::Stability;
use crate::context::Context;
use crate::error::{OsResult, Result};
use crate::files::handle::Handle;
use crate::files::traits::Medium;
use crate::open::file::Direction;
use crate::open::thread_files::{Authorised, ThreadFile};
use crate::steps::mutation::{MAX_INLINE_BYTES, Needs, mutate};
use crate::steps::{opening, permission};

/// The most that one call copies, so that it ends long before a client gives up.
const MAX_COPY_BYTES: u64 = 64 << 20;
/// The step of a copy that has to pass through our memory.
const COPY_STEP_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seek {
    Data,
    Hole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sought {
    pub offset: u64,
    pub eof: bool,
}

/// A `length` of 0 runs to the end of the source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub source_offset: u64,
    pub target_offset: u64,
    pub length: u64,
}

pub(crate) fn seek(cx: &Context<'_>, file: &Handle, offset: u64, what: Seek) -> Result<Sought> {
    let view = permission::authorise(cx, file, Direction::Read)?.view;
    cx.leave_loop_if(view.file.medium() != Medium::Memory)?;
    let now = opening::describe(cx, &view.file)?;
    if offset >= now.size {
        return Err(Errno::NXIO.into());
    }
    // tmpfs looks for a hole page by page.
    cx.leave_loop_if(what == Seek::Hole && now.used > MAX_INLINE_BYTES)?;
    let from = if what == Seek::Data { SeekFrom::Data(offset) } else { SeekFrom::Hole(offset) };
    let offset = match fs::seek(&*view, from) {
        Err(Errno::NXIO) => now.size,
        found => found?,
    };
    Ok(Sought { offset, eof: offset >= now.size })
}

pub(crate) fn change_space(
    cx: &Context<'_>,
    file: &Handle,
    how: FallocateFlags,
    offset: u64,
    length: u64,
) -> Result<()> {
    let Authorised { view, is_set_id, .. } = permission::authorise(cx, file, Direction::Write)?;
    check_range(offset, length)?;
    let needs = Needs { is_data: true, is_set_id, is_long: length > MAX_INLINE_BYTES };
    mutate(cx, &view.file, needs, |mutation| {
        let mark = view.file.syncs.mark();
        mutation.change_data(&view.file, || fs::fallocate(&*view, how, offset, length))?;
        mutation.sync_since(&view.file, Stability::File, mark)
    })
}

/// Goes to a worker whatever its length.
const COPYING: Needs = Needs { is_data: true, is_set_id: true, is_long: true };

pub(crate) fn copy(
    cx: &Context<'_>,
    source: &Handle,
    target: &Handle,
    span: Span,
) -> Result<Written> {
    let (from, to, mut span) = prepare_span(cx, source, target, span)?;
    span.length = span.length.min(MAX_COPY_BYTES);
    let verifier = cx.store().open.verifier.get();
    let count = mutate(cx, &to.file, COPYING, |mutation| {
        mutation.change_data(&to.file, || copy_span(&from, &to, span))
    })?;
    Ok(Written {
        count,
        stability: reached(&to.file, Stability::Unstable),
        verifier,
        attributes: None,
    })
}

pub(crate) fn clone_range(
    cx: &Context<'_>,
    source: &Handle,
    target: &Handle,
    span: Span,
) -> Result<()> {
    let (from, to, Span { source_offset, target_offset, length }) =
        prepare_span(cx, source, target, span)?;
    mutate(cx, &to.file, COPYING, |mutation| {
        let mark = to.file.syncs.mark();
        let ends = ((from.as_fd(), source_offset), (to.as_fd(), target_offset));
        mutation
            .change_data(&to.file, || wirefs_sys::files::clone_range(ends.0, ends.1, length))?;
        // Shared blocks are stable only once both files say so.
        mutation.sync(&from.file)?;
        mutation.sync_since(&to.file, Stability::File, mark)
    })
}

/// RFC 7862 §15.2.3, §15.13.3: the span lies within the source, and does not overlap itself.
fn prepare_span(
    cx: &Context<'_>,
    source: &Handle,
    target: &Handle,
    mut span: Span,
) -> Result<(Arc<ThreadFile>, Arc<ThreadFile>, Span)> {
    if source.export() != target.export() {
        return Err(Errno::XDEV.into());
    }
    cx.leave_loop_if(true)?;
    let from = permission::authorise(cx, source, Direction::Read)?.view;
    let to = permission::authorise(cx, target, Direction::Write)?.view;
    let size = opening::describe(cx, &from.file)?.size;
    let rest = size.checked_sub(span.source_offset).ok_or(Errno::INVAL)?;
    if span.length == 0 {
        span.length = rest;
    }
    let overlaps = span.source_offset.abs_diff(span.target_offset) < span.length;
    if span.length > rest || (source == target && overlaps) {
        return Err(Errno::INVAL.into());
    }
    check_range(span.target_offset, span.length)?;
    Ok((from, to, span))
}

/// Copies at least the start of a span, and says how much.
fn copy_span(from: &ThreadFile, to: &ThreadFile, span: Span) -> OsResult<usize> {
    let Span { mut source_offset, mut target_offset, length } = span;
    let (source, target) = (Some(&mut source_offset), Some(&mut target_offset));
    match fs::copy_file_range(from, source, to, target, length as usize) {
        // The kernel does not copy between all pairs of file systems.
        Err(Errno::XDEV | Errno::OPNOTSUPP | Errno::NOSYS) => {
            let mut buffer = vec![0; length.min(COPY_STEP_BYTES) as usize];
            let count = read_all(from, span.source_offset, &mut buffer)?;
            write_all(to, span.target_offset, &buffer[..count])
        }
        copied => copied,
    }
}
