//! Stable cookies where the file system has none.
//!
//! overlayfs, most FUSE daemons and older tmpfs count entries, so a removal shifts all positions
//! and `rm -r` would skip files. There a name's cookie is its hash, and a listing goes in order of
//! cookies. That takes reading the whole folder, so the sorted names are kept between calls.

use std::collections::BinaryHeap;
use std::ffi::CStr;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wirefs_sys::sync::SharedMutex;

use super::list::{FIRST_COOKIE, RawEntry, Visitor, read_folder};
use crate::open::now_ms;
use crate::state::Purpose;
use crate::{Attributes, Change, Context, Handle, Kind, Result};

/// The most names sorted at once. A larger folder is read once for each such window.
const MAX_WINDOW_NAMES: usize = 128 << 10;
/// The most windows kept, and the most names in them all.
const MAX_WINDOWS: usize = 256;
const MAX_KEPT_NAMES: usize = 4 * MAX_WINDOW_NAMES;
const KEEP_MS: u64 = 2000;
/// The largest folder sorted on a loop. tmpfs counts 20 bytes a name.
const MAX_INLINE_FOLDER_BYTES: u64 = 20 * 1024;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SortedName {
    cookie: u64,
    name: Box<CStr>,
    fileid: u64,
    kind: Option<Kind>,
}

/// The names that follow one cookie.
struct Window {
    after: u64,
    names: Vec<SortedName>,
    /// Beside `names`: those that we have removed since.
    removed: Vec<AtomicBool>,
    reaches_end: bool,
}

impl Window {
    fn continues(&self, cookie: u64) -> bool {
        let has_more = self.names.last().is_some_and(|last| last.cookie > cookie);
        self.after <= cookie && (self.reaches_end || has_more)
    }
}

struct Kept {
    folder: Handle,
    /// The folder's change counter when the window was last right.
    change: u64,
    used_ms: u64,
    window: Arc<Window>,
}

/// Oldest first.
#[derive(Default)]
pub(crate) struct Listings(SharedMutex<Vec<Kept>>);

impl Listings {
    fn find(&self, folder: &Handle, change: u64, cookie: u64) -> Option<Arc<Window>> {
        let mut all = self.0.lock();
        let fits = |kept: &&mut Kept| {
            kept.folder == *folder && kept.change == change && kept.window.continues(cookie)
        };
        let kept = all.iter_mut().rev().find(fits)?;
        kept.used_ms = now_ms();
        Some(Arc::clone(&kept.window))
    }

    fn keep(&self, folder: Handle, change: u64, window: Arc<Window>) {
        let mut all = self.0.lock();
        all.push(Kept { folder, change, used_ms: now_ms(), window });
        all.sort_by_key(|kept| kept.used_ms);
        let mut names: usize = all.iter().map(|kept| kept.window.names.len()).sum();
        let mut dropped = Vec::new();
        while names > MAX_KEPT_NAMES || all.len() > MAX_WINDOWS {
            names -= all[0].window.names.len();
            dropped.push(all.remove(0));
        }
        drop(all);
    }

    /// Keeps a folder's windows right across a removal, or `rm -r` would sort it again and again.
    pub(super) fn note_removal(&self, folder: &Handle, cookie: u64, change: &Change) {
        for kept in self.0.lock().iter_mut() {
            if kept.folder == *folder && kept.change == change.before.change {
                kept.change = change.after.change;
                if let Ok(index) =
                    kept.window.names.binary_search_by_key(&cookie, |name| name.cookie)
                {
                    kept.window.removed[index].store(true, Relaxed);
                }
            }
        }
    }

    /// Drops idle windows, and says whether any are left.
    pub(crate) fn sweep(&self) -> bool {
        let (now, mut all) = (now_ms(), self.0.lock());
        let _idle: Vec<_> = all.extract_if(.., |kept| now > kept.used_ms + KEEP_MS).collect();
        let more = !all.is_empty();
        drop(all);
        more
    }
}

impl Context<'_> {
    /// Keyed, so that nobody can choose names that collide. Positive as a signed file offset.
    pub(super) fn cookie_of(&self, name: &CStr) -> u64 {
        (self.store().state.key.hash(Purpose::Cookie, 0, name.to_bytes()) >> 1).max(FIRST_COOKIE)
    }

    /// True if it reached the end.
    pub(super) fn list_sorted(
        &self,
        folder: &Handle,
        attributes: &Attributes,
        reader: &OwnedFd,
        cookie: u64,
        visit: &mut Visitor<'_>,
    ) -> Result<bool> {
        let listings = &self.store().listings;
        // A new listing reads afresh, since not every file system moves a folder's ctime.
        let kept =
            listings.find(folder, attributes.change, cookie).filter(|_| cookie >= FIRST_COOKIE);
        let is_new = kept.is_none();
        self.leave_loop_if(is_new && attributes.size > MAX_INLINE_FOLDER_BYTES)?;
        let mut window = kept.map_or_else(|| self.sort(reader, cookie), Ok)?;
        let mut visited = false;
        loop {
            let first = window.names.partition_point(|name| name.cookie <= cookie);
            let mut rest = window.names.iter().zip(&window.removed).skip(first);
            let stopped = rest.any(|(SortedName { cookie, name, fileid, kind }, removed)| {
                visited |= !removed.load(Relaxed);
                !removed.load(Relaxed)
                    && visit(RawEntry { name, fileid: *fileid, kind: *kind, cookie: *cookie })
                        .is_break()
            });
            let eof = !stopped && window.reaches_end;
            if stopped && (is_new || window.after > cookie) {
                listings.keep(*folder, attributes.change, Arc::clone(&window));
                self.store().nodes.wake_sweeper();
            }
            // An answer with no entry must be the last.
            match window.names.last() {
                Some(last) if !eof && !visited => {
                    self.leave_loop_if(true)?;
                    window = self.sort(reader, last.cookie)?;
                }
                _ => return Ok(eof),
            }
        }
    }

    fn sort(&self, reader: &OwnedFd, after: u64) -> Result<Arc<Window>> {
        rustix::fs::seek(reader, rustix::fs::SeekFrom::Start(0))?;
        let (mut lowest, mut reaches_end) = (BinaryHeap::<SortedName>::new(), true);
        read_folder(reader, 0, &mut |RawEntry { name, fileid, kind, .. }| {
            let cookie = self.cookie_of(name);
            if cookie > after {
                if lowest.len() == MAX_WINDOW_NAMES {
                    reaches_end = false;
                    if lowest.peek().is_some_and(|highest| highest.cookie < cookie) {
                        return ControlFlow::Continue(());
                    }
                    lowest.pop();
                }
                lowest.push(SortedName { cookie, name: name.into(), fileid, kind });
            }
            ControlFlow::Continue(())
        })?;
        let names = lowest.into_sorted_vec();
        let removed = names.iter().map(|_| AtomicBool::new(false)).collect();
        Ok(Arc::new(Window { after, names, removed, reaches_end }))
    }
}
