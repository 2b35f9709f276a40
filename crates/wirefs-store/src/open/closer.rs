//! Closing a file can mean syncing it, freeing its blocks or asking a daemon. So each volume with
//! files to close has a thread for that, and one that hangs keeps only its own files open.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Condvar, PoisonError};
use std::time::Duration;

use rustc_hash::FxHashMap;
use wirefs_sys::sync::SharedMutex;

use super::file::OpenFile;
use crate::files::handle::ExportId;
use crate::files::identify::record_closing;
use crate::files::names::Names;
use crate::files::traits::Medium;

/// How often a file is tried that a call is still using.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// How long a thread waits for more.
const LINGER: Duration = Duration::from_secs(1);

/// An export, and the fsid of a volume in it.
type VolumeId = (ExportId, u64);

#[derive(Default)]
struct Queue {
    files: Vec<Arc<OpenFile>>,
    has_thread: bool,
    is_working: bool,
}

pub(super) struct Closers {
    queues: SharedMutex<FxHashMap<VolumeId, Queue>>,
    files_came: Condvar,
    files_closed: Condvar,
    names: Arc<Names>,
}

impl Closers {
    pub(super) fn new(names: Arc<Names>) -> Arc<Self> {
        let (files_came, files_closed) = Default::default();
        Arc::new(Self { queues: SharedMutex::default(), files_came, files_closed, names })
    }

    /// Closes files on this thread, and returns those that a call still uses. They must not be left
    /// to that call, which may be on a loop.
    pub(super) fn close(&self, mut files: Vec<Arc<OpenFile>>) -> Vec<Arc<OpenFile>> {
        // Those that need no sync do not wait for those that do.
        files.sort_by_cached_key(|file| file.syncs.is_dirty());
        let close = |file: OpenFile| {
            file.settle();
            record_closing(&self.names, &file.volume, &file.handle, &file);
        };
        files.into_iter().filter_map(|file| Arc::try_unwrap(file).map(close).err()).collect()
    }

    /// Never waits.
    pub(super) fn hand_over(self: &Arc<Self>, files: Vec<Arc<OpenFile>>) {
        if files.is_empty() {
            return;
        }
        let mut queues = self.queues.lock();
        for file in files {
            let volume = (file.handle.export(), file.volume.fsid);
            queues.entry(volume).or_default().files.push(file);
        }
        // If no thread can be had, the next call tries again.
        for (&volume, queue) in queues.iter_mut().filter(|(_, queue)| !queue.has_thread) {
            let closers = Arc::clone(self);
            let thread = std::thread::Builder::new().name("wirefs-close".into());
            queue.has_thread = thread.spawn(move || closers.serve(volume)).is_ok();
        }
        drop(queues);
        self.files_came.notify_all();
    }

    fn serve(&self, volume: VolumeId) {
        let mut in_use = Vec::new();
        while let Some(mut files) = self.next_files(volume, !in_use.is_empty()) {
            files.append(&mut in_use);
            // No signal ends a wait in close(2) for a FUSE daemon, so find out first if it answers.
            if let Some(file) = files.first().filter(|file| file.medium() == Medium::Remote) {
                let _ = rustix::fs::fstatfs(&file.volume.root);
            }
            in_use = self.close(files);
        }
    }

    /// `None` when the thread is to end.
    fn next_files(&self, volume: VolumeId, is_working: bool) -> Option<Vec<Arc<OpenFile>>> {
        let mut queues = self.queues.lock();
        queues.get_mut(&volume)?.is_working = is_working;
        self.files_closed.notify_all();
        let patience = if is_working { RETRY_INTERVAL } else { LINGER };
        let (mut queues, _) = self
            .files_came
            .wait_timeout_while(queues, patience, |queues| queues[&volume].files.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        let Entry::Occupied(mut queue) = queues.entry(volume) else { return None };
        if queue.get().files.is_empty() && !is_working {
            queue.remove();
            return None;
        }
        queue.get_mut().is_working = true;
        Some(std::mem::take(&mut queue.get_mut().files))
    }

    /// Says whether all files of the `chosen` exports were closed in time.
    pub(super) fn wait(&self, chosen: impl Fn(ExportId) -> bool, patience: Duration) -> bool {
        let is_busy = |queues: &mut FxHashMap<VolumeId, Queue>| {
            let mut theirs = queues.iter().filter(|((export, _), _)| chosen(*export));
            theirs.any(|(_, queue)| queue.is_working || !queue.files.is_empty())
        };
        let waited = self.files_closed.wait_timeout_while(self.queues.lock(), patience, is_busy);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}
