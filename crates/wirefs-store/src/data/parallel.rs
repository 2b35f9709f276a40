//! Large writes to one file in memory, from several cores at once.
//!
//! `pwrite` holds the file's inode lock while it copies, which caps the file at one core's speed.
//! A write that would queue for that lock goes through a shared mapping instead.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{OFlags, fgetxattr};
use wirefs_sys::files::FileMapping;

use super::io::write_all;
use crate::attributes::SET_ID;
use crate::context::Context;
use crate::error::OsResult;
use crate::open::thread_files::ThreadFile;
use crate::status::stat;
use crate::steps::opening;

/// Below this, the extra system calls cost more than the wait.
pub(crate) const MIN_PARALLEL_BYTES: usize = 256 << 10;
/// How many other writes must be under way. Mapping small pages costs as much as copying them.
const RIVALS_WITH_HUGE_PAGES: usize = 1;
const RIVALS_WITH_SMALL_PAGES: usize = 3;
/// Mapped pages count as our memory, so they are let go after this much has been written.
const MAX_MAPPED_BYTES: u64 = 64 << 20;
const MIN_MAPPING_BYTES: u64 = 16 << 30;

pub(crate) fn write_in_parallel(
    cx: &Context<'_>,
    view: &ThreadFile,
    offset: u64,
    data: &[u8],
) -> OsResult<usize> {
    let writers = &view.file.parallel.writers;
    let rivals = writers.fetch_add(1, Relaxed);
    // The last byte always goes the usual way, which sets the file's times.
    let body = &data[..data.len() - 1];
    let is_copied = rivals > 0 && write_mapped(cx, view, offset, body, rivals).is_some();
    let done = if is_copied { body.len() } else { 0 };
    let rest = write_all(view, offset + done as u64, &data[done..]);
    writers.fetch_sub(1, Relaxed);
    Ok(done + rest?)
}

/// `None` if the usual way must do it, and report any error.
fn write_mapped(
    cx: &Context<'_>,
    view: &ThreadFile,
    offset: u64,
    data: &[u8],
    rivals: usize,
) -> Option<()> {
    let status = stat(view).ok()?;
    let has_huge_pages = status.stx_blksize as usize > rustix::param::page_size();
    let enough = if has_huge_pages { RIVALS_WITH_HUGE_PAGES } else { RIVALS_WITH_SMALL_PAGES };
    // A mapping cannot grow the file, nor take its privileges away before it changes.
    let is_privileged = || {
        u32::from(status.stx_mode) & SET_ID != 0
            || fgetxattr(view, c"security.capability", &mut [0_u8; 0]).is_ok()
    };
    if rivals < enough || offset + data.len() as u64 >= status.stx_size || is_privileged() {
        return None;
    }
    let mapping = mapping(cx, view, status.stx_size)?;
    let outcome = mapping.write(offset as usize, data);
    // A write maps whole huge pages, even if it fills a part of one.
    let mapped = (data.len() as u64).max(status.stx_blksize.into());
    let before = view.file.parallel.mapped_bytes.fetch_add(mapped, Relaxed);
    if before % MAX_MAPPED_BYTES + mapped >= MAX_MAPPED_BYTES {
        mapping.release_pages();
    }
    outcome.ok()
}

/// Made once, with room to grow. A file that outgrows it is written the usual way out there.
fn mapping<'v>(cx: &Context<'_>, view: &'v ThreadFile, size: u64) -> Option<&'v FileMapping> {
    let map = || {
        let file = opening::open_again(cx, &view.file, OFlags::RDWR | OFlags::NONBLOCK).ok()?;
        FileMapping::new(file.as_fd(), size.saturating_mul(2).max(MIN_MAPPING_BYTES) as usize).ok()
    };
    view.file.parallel.mapping.get_or_init(map).as_ref()
}
