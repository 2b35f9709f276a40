//! Reads and writes of a whole buffer, and what the page cache holds.

use std::io::IoSliceMut;
use std::ops::Range;
use std::os::fd::AsFd;

use rustix::io::{Errno, ReadWriteFlags, pread, preadv2, pwrite};
use wirefs_sys::files::cached_pages;

use crate::error::{Error, OsResult, Result};
use crate::open::thread_files::ThreadFile;

/// How much of a range is in the page cache, or on its way there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Residency {
    All,
    Part,
    None,
}

/// Unknown before Linux 6.5. The range must not be empty.
pub(super) fn residency(file: &ThreadFile, range: &Range<u64>) -> Option<Residency> {
    let page = rustix::param::page_size() as u64;
    Some(match cached_pages(file.as_fd(), range.start, range.end - range.start).ok()? {
        0 => Residency::None,
        pages if pages == range.end.div_ceil(page) - range.start / page => Residency::All,
        _ => Residency::Part,
    })
}

pub(super) fn read_all(file: &ThreadFile, offset: u64, buffer: &mut [u8]) -> OsResult<usize> {
    let mut count = 0;
    while count < buffer.len() {
        match pread(file, &mut buffer[count..], offset + count as u64) {
            Ok(0) => break,
            Ok(more) => count += more,
            Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
    }
    Ok(count)
}

pub(super) fn read_cached(view: &ThreadFile, offset: u64, buffer: &mut [u8]) -> Result<usize> {
    if !view.file.volume.traits.shows_cache {
        return Err(Error::WouldBlock);
    }
    preadv2(view, &mut [IoSliceMut::new(buffer)], offset, ReadWriteFlags::NOWAIT)
        .map_err(|_| Error::WouldBlock)
}

pub(super) fn write_all(file: &ThreadFile, offset: u64, data: &[u8]) -> OsResult<usize> {
    let mut count = 0;
    while count < data.len() {
        match pwrite(file, &data[count..], offset + count as u64) {
            Ok(0) => return Err(Errno::IO),
            Ok(more) => count += more,
            Err(Errno::INTR) => {}
            // The client sends the rest again, and hears the error then.
            Err(Errno::NOSPC | Errno::DQUOT | Errno::FBIG) if count > 0 => break,
            Err(errno) => return Err(errno),
        }
    }
    Ok(count)
}
