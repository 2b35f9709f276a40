//! Holes, reserved space, and copies that stay on the server.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, SeekFrom};

use super::read::read_all;
use super::write::{check_range, write_all};
use crate::context::MAX_INLINE_BYTES;
use crate::files::traits::Medium;
use crate::open::cache::View;
use crate::open::node::Direction;
use crate::{Context, Errno, Handle, Result, Stability, Written};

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

impl Context<'_> {
    /// Fails with `NXIO` from the end of the file on. With no more data, gives the end.
    pub fn seek(&self, file: &Handle, offset: u64, what: Seek) -> Result<Sought> {
        let view = self.authorise(file, Direction::Read)?.view;
        self.leave_loop_if(view.node.medium() != Medium::Memory)?;
        let now = self.describe(&view.node)?;
        if offset >= now.size {
            return Err(Errno::NXIO.into());
        }
        // tmpfs looks for a hole page by page.
        self.leave_loop_if(what == Seek::Hole && now.used > MAX_INLINE_BYTES)?;
        let from = if what == Seek::Data { SeekFrom::Data(offset) } else { SeekFrom::Hole(offset) };
        let offset = match fs::seek(&*view, from) {
            Err(Errno::NXIO) => now.size,
            found => found?,
        };
        Ok(Sought { offset, eof: offset >= now.size })
    }

    /// Reserves space, and grows the file to cover it.
    pub fn allocate(&self, file: &Handle, offset: u64, length: u64) -> Result<()> {
        self.change_space(file, FallocateFlags::empty(), offset, length)
    }

    /// Makes a hole, and keeps the file's size.
    pub fn deallocate(&self, file: &Handle, offset: u64, length: u64) -> Result<()> {
        self.change_space(
            file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            offset,
            length,
        )
    }

    fn change_space(
        &self,
        file: &Handle,
        how: FallocateFlags,
        offset: u64,
        length: u64,
    ) -> Result<()> {
        let view = self.authorise(file, Direction::Write)?.view;
        check_range(offset, length)?;
        self.leave_loop_if(view.node.medium() != Medium::Memory || length > MAX_INLINE_BYTES)?;
        let mark = view.node.syncs.mark();
        self.change_data(&view.node, || Ok(fs::fallocate(&*view, how, offset, length)?))?;
        self.sync_since(&view.node, Stability::File, mark)
    }

    /// Copies up to 64 MiB, as an unstable write.
    pub fn copy(&self, source: &Handle, target: &Handle, span: Span) -> Result<Written> {
        let (from, to, mut span) = self.prepare_span(source, target, span)?;
        span.length = span.length.min(MAX_COPY_BYTES);
        let verifier = self.store().verifier.get();
        let count = self.change_data(&to.node, || copy_span(&from, &to, span))?;
        let stability = self.reached(&to.node, Stability::Unstable);
        Ok(Written { count, stability, verifier, attributes: None })
    }

    /// Makes the target share the source's blocks, where the file system can.
    pub fn clone_range(&self, source: &Handle, target: &Handle, span: Span) -> Result<()> {
        let (from, to, Span { source_offset, target_offset, length }) =
            self.prepare_span(source, target, span)?;
        let mark = to.node.syncs.mark();
        self.change_data(&to.node, || {
            let (from, to) = ((from.as_fd(), source_offset), (to.as_fd(), target_offset));
            Ok(wirefs_sys::files::clone_range(from, to, length)?)
        })?;
        // Shared blocks are stable only once both files say so.
        self.sync(&from.node, Stability::File)?;
        self.sync_since(&to.node, Stability::File, mark)
    }

    /// RFC 7862 §15.2.3, §15.13.3: the span lies within the source, and does not overlap itself.
    fn prepare_span(
        &self,
        source: &Handle,
        target: &Handle,
        mut span: Span,
    ) -> Result<(Arc<View>, Arc<View>, Span)> {
        if source.export() != target.export() {
            return Err(Errno::XDEV.into());
        }
        self.leave_loop_if(true)?;
        let from = self.authorise(source, Direction::Read)?.view;
        let to = self.authorise(target, Direction::Write)?.view;
        let size = self.describe(&from.node)?.size;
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
}

/// Copies at least the start of a span, and says how much.
fn copy_span(from: &View, to: &View, span: Span) -> Result<usize> {
    let Span { mut source_offset, mut target_offset, length } = span;
    let (source, target) = (Some(&mut source_offset), Some(&mut target_offset));
    match fs::copy_file_range(from, source, to, target, length as usize) {
        // The kernel does not copy between all pairs of file systems.
        Err(Errno::XDEV | Errno::OPNOTSUPP | Errno::NOSYS) => {
            let mut buffer = vec![0; length.min(COPY_STEP_BYTES) as usize];
            let count = read_all(from, span.source_offset, &mut buffer)?;
            write_all(to, span.target_offset, &buffer[..count])
        }
        copied => Ok(copied?),
    }
}
