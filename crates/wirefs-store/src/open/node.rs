//! One open file, shared by all threads.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*};
use std::sync::{Arc, OnceLock};

use rustix::fs::OFlags;
use wirefs_sys::sync::SharedMutex;

use super::cache::Grant;
use super::descriptor::Descriptor;
use super::now_ms;
use super::parallel::Parallel;
use super::streams::Streams;
use super::sync::Syncs;
use crate::attributes::stat;
use crate::files::traits::Medium;
use crate::files::volume::Volume;
use crate::store::Shared;
use crate::{Context, Errno, Error, Handle, Patience, Result};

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

/// Reads and writes only read these fields, but for one store per clock tick. The alignment keeps
/// them off the cache line of the reference count.
#[repr(align(64))]
pub(crate) struct Node {
    pub(crate) handle: Handle,
    pub(crate) volume: Arc<Volume>,
    /// Keeps the inode in memory. Usually `O_PATH`.
    anchor: Arc<Descriptor>,
    /// By [`Direction`]. Opened with the server's rights, so each use must be authorised.
    data: [OnceLock<Arc<Descriptor>>; 2],
    used_ms: AtomicU64,
    written_ms: AtomicU64,
    /// Moves when we change who may reach the file.
    pub(crate) permissions: AtomicU32,
    /// By [`Direction`]: the callers, other than the owner, whom the kernel lately let in.
    pub(super) grants: [SharedMutex<Vec<Grant>>; 2],
    /// Held while the mode changes.
    pub(crate) mode: SharedMutex<()>,
    removed: AtomicBool,
    /// Whether any thread's cache has had it.
    pub(super) viewed: AtomicBool,
    /// Set once it has left the table.
    pub(super) closing: AtomicBool,
    pub(crate) syncs: Syncs,
    pub(super) parallel: Parallel,
    /// Made once the file's data goes to or from a disk.
    pub(crate) streams: OnceLock<Box<Streams>>,
}

impl Node {
    pub(crate) fn new(store: &Shared, handle: Handle, volume: Arc<Volume>, file: OwnedFd) -> Self {
        let now = now_ms();
        Self {
            handle,
            volume,
            anchor: store.descriptors.cached.count(file),
            data: Default::default(),
            used_ms: AtomicU64::new(now),
            written_ms: AtomicU64::new(now),
            permissions: AtomicU32::new(0),
            grants: Default::default(),
            mode: SharedMutex::new(()),
            removed: AtomicBool::new(false),
            viewed: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            streams: OnceLock::new(),
            parallel: Parallel::default(),
            syncs: Syncs::new(Arc::clone(&store.verifier)),
        }
    }

    /// For a file that was opened for writing as it was made.
    pub(crate) fn writing_through_anchor(self) -> Self {
        self.data[Direction::Write as usize].get_or_init(|| Arc::clone(&self.anchor));
        self
    }

    #[inline]
    pub(crate) fn medium(&self) -> Medium {
        self.volume.traits.medium
    }

    pub(crate) fn opened(&self, direction: Direction) -> Option<&Arc<Descriptor>> {
        self.data[direction as usize].get()
    }

    pub(super) fn descriptor_count(&self) -> usize {
        let opened = self.data.iter().filter_map(OnceLock::get);
        1 + opened.filter(|file| !Arc::ptr_eq(file, &self.anchor)).count()
    }

    #[inline]
    pub(super) fn touch(&self, now_ms: u64, direction: Direction) {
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

    pub(super) fn is_closing(&self) -> bool {
        self.closing.load(SeqCst)
    }

    pub(crate) fn is_removed(&self) -> bool {
        self.removed.load(Relaxed)
    }

    pub(crate) fn set_removed(&self) {
        self.removed.store(true, Relaxed);
    }
}

impl AsFd for Node {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.anchor.as_fd()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // For a write that raced with the close.
        self.settle();
    }
}

impl Context<'_> {
    /// The shared descriptor for reading or writing a regular file, or for syncing a folder.
    pub(crate) fn data<'n>(&self, node: &'n Node, way: Direction) -> Result<&'n Arc<Descriptor>> {
        if let Some(file) = node.opened(way) {
            return Ok(file);
        }
        self.make_room()?;
        let file = self.store().descriptors.cached.count(self.open_as_server(node, way.flags())?);
        node.touch(now_ms(), way);
        Ok(node.data[way as usize].get_or_init(|| file))
    }

    /// Opens a regular file or a folder whatever its mode, as far as the server can.
    pub(crate) fn open_as_server(&self, node: &Node, mut flags: OFlags) -> Result<OwnedFd> {
        self.leave_loop_if(node.medium() == Medium::Remote)?;
        let descriptors = &self.store().descriptors;
        if self.patience == Patience::Inline {
            // Or the open would wait for a local program's lease.
            flags |= OFlags::NONBLOCK;
        }
        let opened = match descriptors.reopen(node, flags) {
            // A network file system may trust the caller more than it trusts root.
            Err(Errno::ACCESS) if self.store().user.is_root() => {
                let _acting = self.act_as_caller()?;
                descriptors.reopen(node, flags)
            }
            Err(Errno::ACCESS) => return self.open_own_file(node, flags),
            opened => opened,
        };
        self.leave_loop_if(matches!(opened, Err(Errno::AGAIN)))?;
        Ok(opened?)
    }

    /// An ordinary user gets past the mode of a file of their own only by widening it for a moment.
    fn open_own_file(&self, node: &Node, flags: OFlags) -> Result<OwnedFd> {
        const OWNER_READS_AND_WRITES: u32 = 0o600;
        self.leave_loop_if(true)?;
        let descriptors = &self.store().descriptors;
        let _alone = node.mode.lock();
        let mode = stat(node)?.stx_mode.into();
        let refused = |_| Error::Os(Errno::ACCESS);
        descriptors.set_mode(node, mode | OWNER_READS_AND_WRITES).map_err(refused)?;
        let opened = descriptors.reopen(node, flags);
        descriptors.set_mode(node, mode)?;
        Ok(opened?)
    }
}
