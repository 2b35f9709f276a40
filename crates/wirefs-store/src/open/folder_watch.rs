//! Tells whether a change of ours was the only one to a folder.
//!
//! No program can hold the kernel's lock on a folder. But the kernel queues an inotify event before
//! it lets go of that lock, so once our call returns, any event but ours is a local program's.

use std::collections::hash_map::Entry;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, MutexGuard, OnceLock, PoisonError};

use rustc_hash::FxHashMap;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use wirefs_sys::sync::SharedMutex;

use crate::attributes::FileId;
use crate::files::proc::path_through_proc;

/// A user may have 128 in all.
const QUEUES: usize = 4;
/// A read that leaves this much of the buffer free has emptied the queue.
const LARGEST_EVENT_BYTES: usize = 16 + 256;
const BUFFER_BYTES: usize = 4096;

struct WatchedFolder {
    inode: FileId,
    users: usize,
    /// Events that no call of ours has claimed.
    events: u64,
    changing: Arc<std::sync::Mutex<()>>,
}

struct EventQueue {
    inotify: OwnedFd,
    watched: SharedMutex<FxHashMap<i32, WatchedFolder>>,
}

impl EventQueue {
    fn drain(&self) -> MutexGuard<'_, FxHashMap<i32, WatchedFolder>> {
        let mut watched = self.watched.lock();
        let mut buffer = [MaybeUninit::uninit(); BUFFER_BYTES];
        let (mut reader, mut count) = (inotify::Reader::new(&self.inotify, &mut buffer), 0);
        while let Ok(event) = reader.next() {
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                watched.values_mut().for_each(|folder| folder.events += u64::from(u32::MAX));
            } else if let Some(folder) = watched.get_mut(&event.wd()) {
                folder.events += 1;
            }
            count += 1;
            if reader.is_buffer_empty() && count < BUFFER_BYTES / LARGEST_EVENT_BYTES - 1 {
                break;
            }
        }
        watched
    }
}

#[derive(Default)]
pub(crate) struct FolderWatches([OnceLock<Arc<EventQueue>>; QUEUES]);

impl FolderWatches {
    /// `None` if the kernel has no watch to spare.
    pub(crate) fn watch(&self, folder: impl AsFd, inode: FileId) -> Option<FolderWatch> {
        let slot = &self.0[inode.inode as usize % QUEUES];
        if slot.get().is_none() {
            let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
            slot.get_or_init(|| Arc::new(EventQueue { inotify, watched: SharedMutex::default() }));
        }
        let queue = Arc::clone(slot.get()?);
        let names = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let number = inotify::add_watch(&queue.inotify, path_through_proc(folder), names).ok()?;
        let mut watched = queue.watched.lock();
        let new = || WatchedFolder { inode, users: 0, events: 0, changing: Arc::default() };
        let entry = watched.entry(number).or_insert_with(new);
        entry.users += 1;
        let changing = Arc::clone(&entry.changing);
        drop(watched);
        Some(FolderWatch { queue, number, changing })
    }

    /// Names the folders that a local program has changed since we last did.
    pub(crate) fn changed_locally(&self, mut each: impl FnMut(FileId)) {
        for queue in self.0.iter().filter_map(OnceLock::get) {
            for folder in queue.drain().values_mut() {
                if folder.events > 0 && folder.changing.try_lock().is_ok() {
                    folder.events = 0;
                    each(folder.inode);
                }
            }
        }
    }
}

pub(crate) struct FolderWatch {
    queue: Arc<EventQueue>,
    number: i32,
    changing: Arc<std::sync::Mutex<()>>,
}

impl FolderWatch {
    /// Keeps our other calls out of the folder, under whichever export.
    pub(crate) fn lock(&self) -> MutexGuard<'_, ()> {
        self.changing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many names have come or gone since this was last asked. Call under the lock.
    pub(crate) fn take_events(&self) -> u64 {
        let mut watched = self.queue.drain();
        watched.get_mut(&self.number).map_or(0, |folder| std::mem::take(&mut folder.events))
    }
}

impl Drop for FolderWatch {
    fn drop(&mut self) {
        if let Entry::Occupied(mut folder) = self.queue.watched.lock().entry(self.number) {
            folder.get_mut().users -= 1;
            if folder.get().users == 0 {
                folder.remove();
                let _ = inotify::remove_watch(&self.queue.inotify, self.number);
            }
        }
    }
}
