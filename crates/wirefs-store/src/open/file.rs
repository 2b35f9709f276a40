//! One open file, shared by all threads.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*};
use std::sync::{Arc, OnceLock, RwLock};

use rustix::fs::OFlags;
use rustix::io::Errno;
use wirefs_sys::sync::SharedMutex;

use super::descriptor::Descriptor;
use super::folder_watch::FolderWatch;
use super::permit::Permits;
use super::syncs::{Mark, Syncs, Verifier};
use crate::attributes::FileId;
use crate::attributes::{Kind, Stability};
use crate::clock::now_ms;
use crate::error::OsResult;
use crate::files::handle::Handle;
use crate::files::traits::Medium;
use crate::files::volume::Volume;
use crate::streams::{ParallelWrites, Streams};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

impl Direction {
    pub(crate) fn flags(self) -> OFlags {
        match self {
            Self::Read => OFlags::RDONLY,
            Self::Write => OFlags::WRONLY,
        }
    }
}

/// What is known of who may use a file.
#[derive(Default)]
pub(crate) struct KnownRights {
    /// Moves when we change the file's owner or mode.
    pub(crate) version: AtomicU32,
    /// By [`Direction`]: whom the kernel has let in, where only it can tell.
    pub(crate) permits: [SharedMutex<Permits>; 2],
    /// Who has passed `subtree_check`.
    pub(crate) reached_by: SharedMutex<Permits>,
    /// Once the kernel has read the ACL, it keeps it with the inode.
    pub(crate) acl_is_in_memory: AtomicBool,
    /// A ctime, in nanoseconds, under which the file has no ACL.
    pub(crate) no_acl_at: AtomicU64,
    /// Held while the mode changes.
    pub(crate) changing: SharedMutex<()>,
}

/// Reads only read these fields, but for one store per clock tick. The alignment keeps them off the
/// cache line of the reference count.
#[repr(align(64))]
pub(crate) struct OpenFile {
    pub(crate) handle: Handle,
    pub(crate) volume: Arc<Volume>,
    /// Keeps the inode in memory. Usually `O_PATH`.
    pub(crate) anchor: Arc<Descriptor>,
    /// By [`Direction`]. Opened with the server's rights, so each use must be authorised.
    data: [OnceLock<Arc<Descriptor>>; 2],
    used_ms: AtomicU64,
    written_ms: AtomicU64,
    removed: AtomicBool,
    /// A bit for each group of threads that may have it in their caches.
    pub(super) cached_by: AtomicU64,
    /// Set once it has left the table.
    pub(super) closing: AtomicBool,
    pub(crate) rights: KnownRights,
    pub(crate) syncs: Syncs,
    pub(crate) parallel: ParallelWrites,
    /// Made once the file's data goes to or from a disk.
    pub(crate) streams: OnceLock<Box<Streams>>,
    /// Made once we change a folder's names.
    pub(crate) watch: OnceLock<Option<FolderWatch>>,
    /// Taken whole by a worker that will keep the kernel's lock on a file in memory for long, and
    /// tried by a loop that would queue for that.
    pub(crate) long_change: RwLock<()>,
}

impl OpenFile {
    pub(crate) fn new(
        handle: Handle,
        volume: Arc<Volume>,
        anchor: Arc<Descriptor>,
        verifier: Arc<Verifier>,
    ) -> Self {
        let now = now_ms();
        Self {
            handle,
            volume,
            anchor,
            data: Default::default(),
            used_ms: AtomicU64::new(now),
            written_ms: AtomicU64::new(now),
            removed: AtomicBool::new(false),
            cached_by: AtomicU64::new(0),
            closing: AtomicBool::new(false),
            rights: KnownRights::default(),
            syncs: Syncs::new(verifier),
            parallel: ParallelWrites::default(),
            streams: OnceLock::new(),
            watch: OnceLock::new(),
            long_change: RwLock::new(()),
        }
    }

    #[inline]
    pub(crate) fn medium(&self) -> Medium {
        self.volume.traits.medium
    }

    #[inline]
    pub(crate) fn id(&self) -> FileId {
        self.volume.file_id(self.handle.fileid())
    }

    pub(crate) fn opened(&self, direction: Direction) -> Option<&Arc<Descriptor>> {
        self.data[direction as usize].get()
    }

    /// A descriptor that is not `O_PATH`, which spares a walk through `/proc`.
    pub(crate) fn opened_at_all(&self) -> Option<&Arc<Descriptor>> {
        self.data.iter().find_map(OnceLock::get)
    }

    /// Keeps the first descriptor that it is given for a direction.
    pub(crate) fn set_opened(
        &self,
        direction: Direction,
        file: Arc<Descriptor>,
    ) -> &Arc<Descriptor> {
        self.touch(now_ms(), direction);
        self.data[direction as usize].get_or_init(|| file)
    }

    pub(crate) fn streams(&self) -> &Streams {
        self.streams.get_or_init(Box::default)
    }

    #[inline]
    pub(crate) fn touch(&self, now_ms: u64, direction: Direction) {
        let advance = |time: &AtomicU64| {
            if time.load(Relaxed) != now_ms {
                time.store(now_ms, Relaxed);
            }
        };
        advance(&self.used_ms);
        if direction == Direction::Write {
            advance(&self.written_ms);
        }
    }

    /// Only writes count as use of a file that is open for writing, because no local program can
    /// execute it until we close it.
    pub(super) fn last_used_ms(&self) -> u64 {
        match self.opened(Direction::Write) {
            Some(_) => self.written_ms.load(Relaxed),
            None => self.used_ms.load(Relaxed),
        }
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.closing.load(SeqCst)
    }

    pub(crate) fn is_cached_by_a_thread(&self) -> bool {
        self.cached_by.load(SeqCst) != 0
    }

    pub(crate) fn is_removed(&self) -> bool {
        self.removed.load(Relaxed)
    }

    pub(crate) fn set_removed(&self) {
        self.removed.store(true, Relaxed);
    }

    pub(crate) fn sync_through(
        &self,
        file: BorrowedFd<'_>,
        stability: Stability,
        since: Mark,
    ) -> OsResult<()> {
        self.syncs.run(stability, since, || {
            self.streams.get().inspect(|streams| streams.note_sync());
            // The descriptor that was open during the writes is the one to hear of their failure.
            let file = self.opened(Direction::Write).map_or(file, AsFd::as_fd);
            let synced = match stability {
                Stability::File => rustix::fs::fsync(file),
                _ => rustix::fs::fdatasync(file),
            };
            match synced {
                // The file system has no way to sync a folder.
                Err(Errno::INVAL) if self.handle.kind() == Kind::Directory => Ok(()),
                Err(error) => {
                    tracing::error!(%error, inode = self.handle.fileid(), "a sync failed");
                    Err(error)
                }
                Ok(()) => Ok(()),
            }
        })
    }

    /// Syncs uncommitted data before the file is closed. Afterwards the kernel could drop the
    /// inode, and a write-back error with it. A failure moves the verifier.
    pub(super) fn settle(&self) {
        if self.syncs.is_dirty() && !self.is_removed() {
            let _ = self.sync_through(self.as_fd(), Stability::Data, self.syncs.mark());
        }
    }
}

impl AsFd for OpenFile {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.anchor.as_fd()
    }
}
