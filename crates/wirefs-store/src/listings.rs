//! Stable cookies where the file system has none.
//!
//! overlayfs, most FUSE daemons and older tmpfs count entries, so a removal shifts all positions
//! and `rm -r` would skip files. There a name's cookie is its hash, and a listing goes in order of
//! cookies. That takes reading the whole folder, so the sorted names are kept between calls.
//!
//! A listing need not show what comes or goes after it began (readdir(3)). So kept names serve
//! until another listing of the folder begins, however the folder changes meanwhile.

use std::collections::BinaryHeap;
use std::ffi::CStr;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use wirefs_sys::sync::SharedMutex;

use crate::attributes::Kind;
use crate::clock::now_ms;
use crate::entries::{FIRST_COOKIE, RawEntry, Visitor, read_folder};
use crate::error::Result;
use crate::files::handle::Handle;
use crate::state::{Key, Purpose};

/// The most names sorted at once. A larger folder is read once for each such window.
const MAX_WINDOW_NAMES: usize = 256 << 10;
/// The most windows kept, and the most names in them all.
const MAX_WINDOWS: usize = 256;
const MAX_KEPT_NAMES: usize = 2 * MAX_WINDOW_NAMES;
const KEEP_MS: u64 = 2000;

/// Keyed, so that nobody can choose names that collide. Positive as a signed file offset.
pub(crate) fn cookie_of(key: Key, name: &CStr) -> u64 {
    (key.hash(Purpose::Cookie, 0, name.to_bytes()) >> 1).max(FIRST_COOKIE)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SortedName {
    cookie: u64,
    name: Box<CStr>,
    fileid: u64,
    kind: Option<Kind>,
}

/// The names that follow one cookie.
struct Window {
    /// Rises with each reading of any folder.
    serial: u64,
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
    used_ms: u64,
    window: Arc<Window>,
}

/// One call's listing.
pub(crate) struct Listing<'a> {
    pub(crate) folder: &'a Handle,
    pub(crate) reader: &'a OwnedFd,
    pub(crate) key: Key,
    /// Fails if the folder is too large to be read on this thread.
    pub(crate) may_sort: Result<()>,
}

pub(crate) struct Listings {
    /// Oldest first.
    kept: SharedMutex<Vec<Kept>>,
    readings: AtomicU64,
    /// By a hash of the folder: the serial number of the last reading that began a listing.
    begun: Box<[AtomicU64]>,
}

impl Default for Listings {
    fn default() -> Self {
        let begun = (0..1 << 14).map(|_| AtomicU64::new(0)).collect();
        Self { kept: SharedMutex::default(), readings: AtomicU64::new(0), begun }
    }
}

impl Listings {
    fn begun(&self, folder: &Handle) -> &AtomicU64 {
        &self.begun[folder.mac() as usize % self.begun.len()]
    }

    /// True if it reached the end.
    pub(crate) fn list(
        &self,
        listing: &Listing<'_>,
        cookie: u64,
        visit: &mut Visitor<'_>,
    ) -> Result<bool> {
        let kept = (cookie >= FIRST_COOKIE).then(|| self.find(listing.folder, cookie)).flatten();
        let mut is_new = kept.is_none();
        let mut window = kept.map_or_else(|| self.sort(listing, cookie), Ok)?;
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
            if stopped && is_new {
                self.keep(*listing.folder, Arc::clone(&window));
            }
            // An answer with no entry must be the last.
            match window.names.last() {
                Some(last) if !eof && !visited => {
                    (window, is_new) = (self.sort(listing, last.cookie)?, true)
                }
                _ => return Ok(eof),
            }
        }
    }

    fn find(&self, folder: &Handle, cookie: u64) -> Option<Arc<Window>> {
        let (begun, mut all) = (self.begun(folder).load(SeqCst), self.kept.lock());
        let fits = |kept: &&mut Kept| {
            kept.folder == *folder && kept.window.serial >= begun && kept.window.continues(cookie)
        };
        let kept = all.iter_mut().rev().find(fits)?;
        kept.used_ms = now_ms();
        Some(Arc::clone(&kept.window))
    }

    fn keep(&self, folder: Handle, window: Arc<Window>) {
        let (begun, mut all) = (self.begun(&folder).load(SeqCst), self.kept.lock());
        let is_outdated = |kept: &mut Kept| kept.folder == folder && kept.window.serial < begun;
        let mut dropped: Vec<_> = all.extract_if(.., is_outdated).collect();
        all.push(Kept { folder, used_ms: now_ms(), window });
        all.sort_by_key(|kept| kept.used_ms);
        let mut names: usize = all.iter().map(|kept| kept.window.names.len()).sum();
        while names > MAX_KEPT_NAMES || all.len() > MAX_WINDOWS {
            names -= all[0].window.names.len();
            dropped.push(all.remove(0));
        }
        drop(all);
    }

    /// So that a client is not told of a name that it has removed itself.
    pub(crate) fn note_removal(&self, folder: &Handle, cookie: u64) {
        for Kept { window, .. } in self.kept.lock().iter().filter(|kept| kept.folder == *folder) {
            if let Ok(index) = window.names.binary_search_by_key(&cookie, |name| name.cookie) {
                window.removed[index].store(true, Relaxed);
            }
        }
    }

    /// Drops idle windows, and says whether any are left.
    pub(crate) fn sweep(&self) -> bool {
        let (now, mut all) = (now_ms(), self.kept.lock());
        let _idle: Vec<_> = all.extract_if(.., |kept| now > kept.used_ms + KEEP_MS).collect();
        let more = !all.is_empty();
        drop(all);
        more
    }

    fn sort(&self, listing: &Listing<'_>, after: u64) -> Result<Arc<Window>> {
        listing.may_sort?;
        let serial = self.readings.fetch_add(1, SeqCst) + 1;
        rustix::fs::seek(listing.reader, rustix::fs::SeekFrom::Start(0))?;
        let (mut lowest, mut reaches_end) = (BinaryHeap::<SortedName>::new(), true);
        read_folder(listing.reader, 0, &mut |RawEntry { name, fileid, kind, .. }| {
            let cookie = cookie_of(listing.key, name);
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
        let mut names = lowest.into_vec();
        names.sort_unstable();
        if after < FIRST_COOKIE {
            self.begun(listing.folder).fetch_max(serial, SeqCst);
        }
        let removed = names.iter().map(|_| AtomicBool::new(false)).collect();
        Ok(Arc::new(Window { serial, after, names, removed, reaches_end }))
    }
}
