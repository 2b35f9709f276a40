//! Reading.

use std::io::IoSliceMut;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::io::{ReadWriteFlags, pread, preadv2};

use crate::files::traits::Medium;
use crate::open::cache::{Authorised, View};
use crate::open::node::Direction;
use crate::open::streams::Route;
use crate::{Attributes, Context, Errno, Error, Handle, Patience, Result};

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

impl Context<'_> {
    /// Fills `buffer`, unless the file ends first.
    pub fn read(
        &self,
        file: &Handle,
        offset: u64,
        buffer: &mut [u8],
        attributes: bool,
    ) -> Result<Read> {
        let granted = self.authorise(file, Direction::Read)?;
        let view = &*granted.view;
        let room = (i64::MAX as u64).saturating_sub(offset);
        let wanted = buffer.len().min(room as usize);
        let buffer = &mut buffer[..wanted];
        let count = match self.patience {
            _ if view.node.medium() == Medium::Memory => read_all(view, offset, buffer)?,
            Patience::Inline
                if trips(view, offset, wanted as u64)
                    || needs_disk(&granted, offset, wanted as u64)
                    || granted.may_read_directly(offset, buffer) =>
            {
                return Err(Error::WouldBlock);
            }
            Patience::Inline => read_cached(view, offset, buffer)?,
            Patience::MayWait => self.read_from_disk(&granted, offset, buffer)?,
        };
        let end = offset + count as u64;
        // Well inside the file, its size need not be asked for. If it has just shrunk to end right
        // here, the client learns that from its next read.
        if !attributes && count == wanted && end < granted.recent_size {
            return Ok(Read { count, eof: false, attributes: None });
        }
        let now = self.describe_through(&view.node, view)?;
        // On a disk, a short read that is not at the end met a page that is not in memory.
        self.leave_loop_if(count < wanted && end < now.size)?;
        let eof = end >= now.size || (count == 0 && wanted > 0);
        Ok(Read { count, eof, attributes: attributes.then_some(now) })
    }

    /// The same bytes as [`read`](Self::read), left in the page cache for `sendfile`. `None` if
    /// there are none, or if some may not be in memory.
    pub fn resident(&self, file: &Handle, offset: u64, length: usize) -> Result<Option<Resident>> {
        let view = self.authorise(file, Direction::Read)?.view;
        let in_memory = view.node.medium() == Medium::Memory;
        if !in_memory && !view.node.volume.traits.shows_cache {
            return Ok(None);
        }
        let attributes = self.describe_through(&view.node, &*view)?;
        let length = attributes.size.saturating_sub(offset).min(length as u64);
        if length == 0 || !(in_memory || is_cached(&view, offset, length)) {
            return Ok(None);
        }
        if trips(&view, offset, length) {
            self.leave_loop_if(true)?;
            view.read_ahead(offset..offset + length, attributes.size, Route::ThroughCache);
        }
        let eof = offset + length == attributes.size;
        Ok(Some(Resident { file: view, offset, length: length as usize, eof, attributes }))
    }

    fn read_from_disk(&self, file: &Authorised, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let (view, length) = (&file.view, buffer.len() as u64);
        let waiting = file.may_read_directly(offset, buffer).then(|| view.wait_for(length));
        let (mut count, wanted) = match &waiting {
            Some(waiting) if waiting.is_deep => (0, Route::Direct),
            Some(_) => (0, Route::ThroughCache),
            None if needs_disk(file, offset, length) => (0, Route::ThroughCache),
            None => (read_cached(view, offset, buffer).unwrap_or(0), Route::ThroughCache),
        };
        let is_missing = count < buffer.len() && offset + (count as u64) < file.recent_size;
        if view.node.volume.traits.shows_cache
            && (is_missing || trips(view, offset, length))
            && view.read_ahead(offset..offset + length, file.recent_size, wanted) == Route::Direct
        {
            count = self.read_directly(view, offset, buffer);
        }
        Ok(count + read_all(view, offset + count as u64, &mut buffer[count..])?)
    }
}

pub(super) fn read_all(file: &View, offset: u64, buffer: &mut [u8]) -> Result<usize> {
    let mut count = 0;
    while count < buffer.len() {
        match pread(file, &mut buffer[count..], offset + count as u64) {
            Ok(0) => break,
            Ok(more) => count += more,
            Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(count)
}

pub(crate) fn read_cached(view: &View, offset: u64, buffer: &mut [u8]) -> Result<usize> {
    if !view.node.volume.traits.shows_cache {
        return Err(Error::WouldBlock);
    }
    preadv2(view, &mut [IoSliceMut::new(buffer)], offset, ReadWriteFlags::NOWAIT)
        .map_err(|_| Error::WouldBlock)
}

#[inline]
fn trips(view: &View, offset: u64, length: u64) -> bool {
    view.node.streams.get().is_some_and(|streams| streams.trips(&(offset..offset + length)))
}

#[inline]
fn needs_disk(file: &Authorised, offset: u64, length: u64) -> bool {
    file.view.needs_disk(&(offset..file.recent_size.min(offset + length)))
}

fn is_cached(view: &View, offset: u64, length: u64) -> bool {
    // Pages that the disk is still filling count as held, and it fills the last one last.
    view.holds_in_memory(&(offset..offset + length))
        && read_cached(view, offset + length - 1, &mut [0]) == Ok(1)
}
