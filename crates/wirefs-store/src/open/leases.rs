//! The files that must not change unnoticed, and the thread that notices.
//!
//! A kernel lease holds up a local program that opens the file. It misses renames, removals and
//! changes of attributes, which inotify reports afterwards.

use std::io::{PipeReader, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak, mpsc};

use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::{Errno, fcntl_dupfd_cloexec, retry_on_intr};
use wirefs_sys::files::{BreakReceiver, BreakSignals, LeaseBreak, end_lease, set_lease};
use wirefs_sys::sync::{SharedMutex, SharedRwLock};

use super::descriptor::Descriptor;
use super::table::OpenFiles;
use crate::attributes::FileId;
use crate::error::OsResult;
use crate::files::handle::Handle;

/// Ending a watch makes an event too, so the thread takes such events in batches.
const PAUSE_AFTER_NO_NEWS: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseKind {
    /// Nobody else changes the file.
    Read,
    /// Nobody else opens it.
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Disturbance {
    /// The file's names or attributes have changed.
    Changed,
    /// A local program waits to open it.
    Opened,
}

type Listener = Box<dyn Fn(FileId, Disturbance) + Send + Sync>;

/// What the thread knows of a lease. It owns no descriptor, since closing one may wait for a disk.
struct LeasedFile {
    file: FileId,
    kind: LeaseKind,
    handle: Handle,
    descriptor: Weak<Descriptor>,
    disturbance: SharedMutex<Option<Disturbance>>,
    own_changes: AtomicUsize,
    /// Whether a copy of the descriptor is kept elsewhere than in `handle`'s open file.
    is_lent: AtomicBool,
}

#[derive(Default)]
struct Index {
    /// A file is listed from before its watch is added until after that is removed.
    by_file: FxHashMap<FileId, (Arc<LeasedFile>, Weak<Lease>)>,
    by_descriptor: FxHashMap<RawFd, Arc<LeasedFile>>,
    by_watch: FxHashMap<i32, Arc<LeasedFile>>,
}

struct Watcher {
    index: SharedRwLock<Index>,
    /// Held from reading events until they are dealt with.
    reading: SharedMutex<()>,
    inotify: OwnedFd,
    listener: Listener,
    write_leases: AtomicUsize,
}

struct Running {
    watcher: Arc<Watcher>,
    receiver: BreakReceiver,
    _stops_thread: PipeWriter,
}

#[derive(Default)]
pub(crate) struct Leases(OnceLock<Running>);

/// A file that is about to be leased.
pub(crate) struct Candidate {
    pub(crate) file: FileId,
    pub(crate) handle: Handle,
    pub(crate) kind: LeaseKind,
    /// Open for reading, and for a write lease also for writing.
    pub(crate) descriptor: Arc<Descriptor>,
    /// Its path through `/proc`.
    pub(crate) path: String,
    /// Whether a watch alone will do, where the kernel grants no lease.
    pub(crate) is_exclusive: bool,
    pub(crate) is_remote: bool,
}

impl Leases {
    pub(crate) fn start(&self, listener: Listener) -> std::io::Result<()> {
        let watcher = Arc::new(Watcher {
            index: SharedRwLock::default(),
            reading: SharedMutex::default(),
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            listener,
            write_leases: 0.into(),
        });
        let ((stopped, _stops_thread), (ready, started)) = (std::io::pipe()?, mpsc::channel());
        let own = watcher.clone();
        std::thread::Builder::new().name("wirefs-leases".into()).spawn(move || {
            let signals = BreakSignals::for_this_thread();
            _ = ready.send(signals.as_ref().map(|(_, receiver)| *receiver).map_err(|errno| *errno));
            signals.and_then(|(signals, _)| own.run(&signals, &stopped))
        })?;
        let receiver = started.recv().map_err(std::io::Error::other)??;
        self.0.get_or_init(|| Running { watcher, receiver, _stops_thread });
        Ok(())
    }

    /// `Err` with the lease that the file has already, if that can be shared.
    pub(crate) fn check_vacant(
        &self,
        file: FileId,
        kind: LeaseKind,
    ) -> Result<(), Option<Arc<Lease>>> {
        let index = self.0.get().ok_or(None)?.watcher.index.read();
        let Some((watched, lease)) = index.by_file.get(&file) else { return Ok(()) };
        let can_share = (kind, watched.kind) == (LeaseKind::Read, LeaseKind::Read)
            && watched.disturbance.lock().is_none();
        Err(can_share.then(|| lease.upgrade()).flatten())
    }

    pub(crate) fn take(&self, candidate: Candidate, table: &Arc<OpenFiles>) -> Option<Arc<Lease>> {
        let Running { watcher, receiver, .. } = self.0.get()?;
        let Candidate { file, handle, kind, descriptor, is_remote, .. } = candidate;
        let watched = Arc::new(LeasedFile {
            file,
            kind,
            handle,
            descriptor: Arc::downgrade(&descriptor),
            disturbance: SharedMutex::default(),
            own_changes: 0.into(),
            is_lent: false.into(),
        });
        let mut index = watcher.index.write();
        if index.by_file.contains_key(&file) {
            return None;
        }
        index.by_descriptor.insert(descriptor.as_fd().as_raw_fd(), watched.clone());
        watcher.write_leases.fetch_add(usize::from(kind == LeaseKind::Write), SeqCst);
        let (watcher, table, watch) = (watcher.clone(), Arc::downgrade(table), OnceLock::new());
        let lease = Arc::new(Lease { watcher, table, watched, descriptor, watch, is_remote });
        index.by_file.insert(file, (lease.watched.clone(), Arc::downgrade(&lease)));
        drop(index);
        let leased = if is_remote {
            Err(Errno::INVAL)
        } else {
            set_lease(lease.descriptor.as_fd(), kind == LeaseKind::Write, *receiver)
        };
        let is_covered = leased.is_ok() || (candidate.is_exclusive && leased != Err(Errno::AGAIN));
        (is_covered && lease.add_watch(&candidate.path).is_ok()).then_some(lease)
    }

    /// A copy of the descriptor behind a write lease, which any other open would break.
    #[inline]
    pub(crate) fn descriptor_for(
        &self,
        file: FileId,
        user: Option<&Handle>,
    ) -> Option<OsResult<OwnedFd>> {
        let watcher = &self.0.get()?.watcher;
        if watcher.write_leases.load(SeqCst) == 0 {
            return None;
        }
        let index = watcher.index.read();
        let (watched, _) =
            index.by_file.get(&file).filter(|(it, _)| it.kind == LeaseKind::Write)?;
        watched.is_lent.fetch_or(user != Some(&watched.handle), SeqCst);
        Some(fcntl_dupfd_cloexec(watched.descriptor.upgrade()?, 0))
    }

    pub(crate) fn own_change(&self, file: FileId) -> Option<OwnChange> {
        let watcher = &self.0.get()?.watcher;
        let watched = watcher.index.read().by_file.get(&file)?.0.clone();
        (watched.kind == LeaseKind::Write).then(|| {
            watcher.read_events(|| _ = watched.own_changes.fetch_add(1, Relaxed));
            OwnChange { watcher: watcher.clone(), watched }
        })
    }
}

impl Watcher {
    fn run(&self, signals: &BreakSignals, stopped: &PipeReader) -> OsResult<()> {
        let sources: [BorrowedFd<'_>; 3] = [stopped.as_fd(), signals.as_fd(), self.inotify.as_fd()];
        let mut events = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        loop {
            retry_on_intr(|| poll(&mut events, None))?;
            if !events[0].revents().is_empty() {
                return Ok(());
            }
            let mut has_news = self.read_events(|| ());
            while let Some(broken) = signals.take() {
                let index = self.index.read();
                let meant = match broken {
                    LeaseBreak::Of(number) => {
                        index.by_descriptor.get(&number).cloned().into_iter().collect()
                    }
                    LeaseBreak::Unknown => index.by_descriptor.values().cloned().collect(),
                };
                drop(index);
                has_news |= self.report(meant, Disturbance::Opened);
            }
            if !has_news {
                // A program that waits for a lease ends the pause.
                retry_on_intr(|| poll(&mut events[..2], Some(&PAUSE_AFTER_NO_NEWS)))?;
            }
        }
    }

    /// Deals with all events so far, and then runs `afterwards`. False if none was news.
    fn read_events(&self, afterwards: impl FnOnce()) -> bool {
        let (reading, mut changed) = (self.reading.lock(), Vec::new());
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = events.next() {
            let index = self.index.read();
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                changed.extend(index.by_watch.values().cloned());
            }
            let meant = index.by_watch.get(&event.wd());
            changed.extend(meant.filter(|it| it.own_changes.load(Relaxed) == 0).cloned());
        }
        afterwards();
        drop(reading);
        self.report(changed, Disturbance::Changed)
    }

    fn report(&self, leases: Vec<Arc<LeasedFile>>, disturbance: Disturbance) -> bool {
        for watched in &leases {
            let mut known = watched.disturbance.lock();
            *known = (*known).max(Some(disturbance));
            drop(known);
            (self.listener)(watched.file, disturbance);
        }
        !leases.is_empty()
    }
}

/// While this lives, whoever else opens or changes the file is reported.
pub struct Lease {
    watcher: Arc<Watcher>,
    table: Weak<OpenFiles>,
    watched: Arc<LeasedFile>,
    descriptor: Arc<Descriptor>,
    watch: OnceLock<i32>,
    is_remote: bool,
}

impl Lease {
    /// The gravest that has been reported.
    pub fn disturbance(&self) -> Option<Disturbance> {
        *self.watched.disturbance.lock()
    }

    /// Whether dropping it belongs on a worker: closing may write data, or free a removed file's.
    pub fn may_wait_to_end(&self) -> bool {
        self.is_remote || self.watched.kind == LeaseKind::Write || self.disturbance().is_some()
    }

    fn add_watch(&self, path: &str) -> OsResult<()> {
        let mut flags = WatchFlags::ATTRIB | WatchFlags::MOVE_SELF | WatchFlags::DELETE_SELF;
        // Setting mtime alone counts as a write. Under a write lease the writes are our own.
        flags.set(WatchFlags::MODIFY, self.watched.kind == LeaseKind::Read);
        let watch = inotify::add_watch(&self.watcher.inotify, path, flags)?;
        self.watch.get_or_init(|| watch);
        self.watcher.index.write().by_watch.insert(watch, self.watched.clone());
        Ok(())
    }

    /// Whether closing our descriptor ends the lease. A program that waits to execute the file then
    /// finds it closed, and not busy.
    fn ends_by_closing(&self) -> bool {
        let LeasedFile { kind, handle, is_lent, .. } = &*self.watched;
        *kind == LeaseKind::Write
            && !is_lent.load(SeqCst)
            && self.table.upgrade().is_some_and(|table| table.get(handle).is_none())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Watcher { index, inotify, write_leases, .. } = &*self.watcher;
        if let Some(watch) = self.watch.get() {
            index.write().by_watch.remove(watch);
            _ = inotify::remove_watch(inotify, *watch);
        }
        let mut index = index.write();
        index.by_descriptor.remove(&self.descriptor.as_fd().as_raw_fd());
        // Under the index's lock, so that nobody borrows the descriptor after this is decided.
        if !self.is_remote && !self.ends_by_closing() {
            _ = end_lease(self.descriptor.as_fd());
        }
        index.by_file.remove(&self.watched.file);
        write_leases.fetch_sub(usize::from(self.watched.kind == LeaseKind::Write), SeqCst);
    }
}

/// While this lives, changes to a file under a write lease are taken for its holder's.
pub struct OwnChange {
    watcher: Arc<Watcher>,
    watched: Arc<LeasedFile>,
}

impl Drop for OwnChange {
    fn drop(&mut self) {
        self.watcher.read_events(|| _ = self.watched.own_changes.fetch_sub(1, Relaxed));
    }
}
