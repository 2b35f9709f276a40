//! Work that may wait for a disk, for threads that must not. Each disk has a queue of its own, so
//! a stalled one holds up only its own chores.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use wirefs_sys::sync::SharedMutex;

type Chore = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Disk {
    StateFolder,
    Device(u64),
}

/// Every chore gives up or stores state, so the limits on state bound the queues.
#[derive(Clone, Default)]
pub(crate) struct Chores {
    /// A disk is listed while a thread works for it.
    queues: Arc<SharedMutex<FxHashMap<Disk, VecDeque<Chore>>>>,
}

impl Chores {
    pub fn add(&self, disk: Disk, chore: impl FnOnce() + Send + 'static) {
        match self.queues.lock().entry(disk) {
            Entry::Occupied(mut queue) => return queue.get_mut().push_back(Box::new(chore)),
            Entry::Vacant(idle) => idle.insert(VecDeque::from([Box::new(chore) as Chore])),
        };
        let chores = self.clone();
        let thread = std::thread::Builder::new().name("wirefs-chore".into());
        if thread.spawn(move || chores.work(disk)).is_err() {
            // Late is better than never: others may be waiting for a lock.
            self.work(disk);
        }
    }

    fn work(&self, disk: Disk) {
        while let Some(chore) = self.next(disk) {
            chore();
        }
    }

    fn next(&self, disk: Disk) -> Option<Chore> {
        let mut queues = self.queues.lock();
        let chore = queues.get_mut(&disk)?.pop_front();
        if chore.is_none() {
            queues.remove(&disk);
        }
        chore
    }

    pub fn are_done(&self) -> bool {
        self.queues.lock().is_empty()
    }
}
