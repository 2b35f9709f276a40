//! Each thread's view of the files and folders that it uses, and of who may read and write them.
//!
//! A hit takes the thread's own lock and counts a reference of the thread's own. Other threads
//! take that lock only to close one of its files, which they can do while it sleeps.

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use wirefs_sys::sync::{LocalMutex, SharedRwLock};

use super::descriptor::Descriptor;
use super::file::{Direction, OpenFile};
use super::permit::{Permit, Permits};
use crate::clock::now_ms;
use crate::files::handle::Handle;
use crate::identity::Identity;

/// How many files a thread remembers.
const MAX_FILES: usize = 4096;
/// As many as [`OpenFile::cached_by`] has bits.
const GROUPS: usize = 64;

/// A file as one thread reads it, or writes it.
#[repr(align(64))]
pub(crate) struct ThreadFile {
    /// First, so that it is never the last descriptor of its file to close.
    pub(crate) descriptor: Arc<Descriptor>,
    pub(crate) file: Arc<OpenFile>,
}

impl AsFd for ThreadFile {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// A file that the caller may read, or write.
#[derive(Clone)]
pub(crate) struct Authorised {
    pub(crate) view: Arc<ThreadFile>,
    /// The file's size up to a second ago.
    pub(crate) recent_size: u64,
    pub(crate) is_set_id: bool,
}

/// An open file, through the thread's own reference if it has one.
pub(crate) enum FileRef {
    Own(Arc<ThreadFile>),
    Shared(Arc<OpenFile>),
}

impl Deref for FileRef {
    type Target = Arc<OpenFile>;

    #[inline]
    fn deref(&self) -> &Arc<OpenFile> {
        match self {
            Self::Own(view) => &view.file,
            Self::Shared(file) => file,
        }
    }
}

impl AsFd for FileRef {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Own(view) => view.as_fd(),
            Self::Shared(file) => file.as_fd(),
        }
    }
}

/// By [`Direction`].
type Files = FxHashMap<Handle, [Option<(Authorised, Permits)>; 2]>;

pub(crate) struct ThreadFiles {
    files: Arc<LocalMutex<Files>>,
    group: usize,
}

impl ThreadFiles {
    #[inline]
    pub(crate) fn knows(&self, file: &Handle) -> bool {
        self.files.lock().contains_key(file)
    }

    #[inline]
    pub(crate) fn get(&self, file: &Handle) -> Option<FileRef> {
        let files = self.files.lock();
        let view = &files.get(file)?.iter().flatten().next()?.0.view;
        view.file.touch(now_ms(), Direction::Read);
        Some(FileRef::Own(Arc::clone(view)))
    }

    #[inline]
    pub(crate) fn authorised(
        &self,
        file: &Handle,
        direction: Direction,
        caller: &Identity,
    ) -> Option<Authorised> {
        let now = now_ms();
        let files = self.files.lock();
        let (authorised, permits) = files.get(file)?[direction as usize].as_ref()?;
        let file = &authorised.view.file;
        permits.find(caller, file.rights.version.load(Acquire), now)?;
        file.touch(now, direction);
        Some(authorised.clone())
    }

    /// The permit under which `caller` reads `file` here.
    pub(crate) fn read_permit(&self, file: &Handle, caller: &Identity) -> Option<Permit> {
        let files = self.files.lock();
        let (authorised, permits) = files.get(file)?[Direction::Read as usize].as_ref()?;
        permits.find(caller, authorised.view.file.rights.version.load(Acquire), now_ms()).cloned()
    }

    pub(crate) fn view(
        &self,
        file: &Arc<OpenFile>,
        direction: Direction,
    ) -> Option<Arc<ThreadFile>> {
        let files = self.files.lock();
        let view = &files.get(&file.handle)?[direction as usize].as_ref()?.0.view;
        Arc::ptr_eq(&view.file, file).then(|| Arc::clone(view))
    }

    /// Spares the next call on a folder the table's lock.
    pub(crate) fn remember_folder(&self, file: Arc<OpenFile>) -> FileRef {
        let view = Arc::new(ThreadFile { descriptor: Arc::clone(&file.anchor), file });
        let authorised = Authorised { view, recent_size: 0, is_set_id: false };
        self.remember(&authorised, Direction::Read, None);
        FileRef::Own(authorised.view)
    }

    pub(crate) fn remember(&self, new: &Authorised, direction: Direction, permit: Option<Permit>) {
        let file = &new.view.file;
        // Whoever closes the file sets its flag first, and then reads this.
        file.cached_by.fetch_or(1 << self.group, SeqCst);
        let mut files = self.files.lock();
        if file.is_closing() {
            return;
        }
        if files.len() >= MAX_FILES && !files.contains_key(&file.handle) {
            files.extract_if(|_, _| true).take(MAX_FILES / 4).for_each(drop);
        }
        let slot = &mut files.entry(file.handle).or_default()[direction as usize];
        let same = slot.take().filter(|(old, _)| Arc::ptr_eq(&old.view, &new.view));
        let mut permits = same.map_or_else(Permits::default, |(_, permits)| permits);
        permit.into_iter().for_each(|permit| permits.add(permit));
        *slot = Some((new.clone(), permits));
    }
}

/// Every thread's files, in groups, so that closing a file disturbs only the threads that have it.
pub(super) struct Threads {
    groups: [SharedRwLock<Vec<Weak<LocalMutex<Files>>>>; GROUPS],
    started: AtomicUsize,
}

impl Threads {
    pub(super) fn new() -> Self {
        Self { groups: std::array::from_fn(|_| SharedRwLock::default()), started: 0.into() }
    }

    pub(super) fn add(&self) -> ThreadFiles {
        let (files, group) = (Arc::default(), self.started.fetch_add(1, Relaxed) % GROUPS);
        let mut members = self.groups[group].write();
        members.retain(|other| other.strong_count() > 0);
        members.push(Arc::downgrade(&files));
        ThreadFiles { files, group }
    }

    /// Marks a file as closing, and takes it out of every thread's cache.
    pub(super) fn forget(&self, file: &OpenFile) {
        file.closing.store(true, SeqCst);
        let mut groups = file.cached_by.load(SeqCst);
        while groups != 0 {
            let members = self.groups[groups.trailing_zeros() as usize].read();
            for files in members.iter().filter_map(Weak::upgrade) {
                let forgotten = files.lock().remove(&file.handle);
                drop(forgotten);
            }
            groups &= groups - 1;
        }
    }
}
