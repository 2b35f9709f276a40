//! The table of open files, and when each is closed.

use std::collections::hash_map::Entry;
use std::fmt;
use std::hash::BuildHasher;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use rustc_hash::{FxBuildHasher, FxHashMap};
use wirefs_sys::sync::SharedMutex;

use super::cache::Caches;
use super::node::{Direction, Node};
use super::now_ms;
use crate::store::Shared;
use crate::{Context, Error, Handle, Result};

const SHARDS: usize = 256;

/// How long a file stays open after its last use.
const IDLE_MS: u64 = 1000;

#[derive(Default)]
struct Shard {
    nodes: FxHashMap<Handle, Arc<Node>>,
    /// How many [`Hold`]s each file has, open or not.
    holds: FxHashMap<Handle, usize>,
}

#[derive(Default)]
#[repr(align(128))]
struct Padded(SharedMutex<Shard>);

pub(crate) struct Nodes {
    shards: Box<[Padded]>,
    pub(super) caches: Caches,
    /// Lets one thread at a time choose what to close for room.
    choosing: SharedMutex<()>,
    sweeper: OnceLock<Thread>,
}

impl Nodes {
    pub(crate) fn new() -> Self {
        Self {
            shards: (0..SHARDS).map(|_| Padded::default()).collect(),
            caches: Caches::default(),
            choosing: SharedMutex::new(()),
            sweeper: OnceLock::new(),
        }
    }

    pub(crate) fn set_sweeper(&self, sweeper: Thread) {
        self.sweeper.get_or_init(|| sweeper);
    }

    pub(crate) fn wake_sweeper(&self) {
        self.sweeper.get().inspect(|sweeper| sweeper.unpark());
    }

    fn shard(&self, file: &Handle) -> &SharedMutex<Shard> {
        // A shard's own map uses both ends of the hash.
        &self.shards[(FxBuildHasher.hash_one(file) >> 32) as usize % SHARDS].0
    }

    pub(crate) fn get(&self, file: &Handle) -> Option<Arc<Node>> {
        let node = Arc::clone(self.shard(file).lock().nodes.get(file)?);
        node.touch(now_ms(), Direction::Read);
        Some(node)
    }

    pub(crate) fn is_held(&self, file: &Handle) -> bool {
        self.shard(file).lock().holds.contains_key(file)
    }

    /// Notes that a file has lost its last name, and says whether it is still to be served.
    pub(crate) fn keeps_removed(&self, node: &Node) -> bool {
        node.set_removed();
        self.is_held(&node.handle)
    }

    /// Takes files out of the table. `chosen` is also told whether each is held.
    fn take_where(&self, mut chosen: impl FnMut(&Node, bool) -> bool) -> Vec<Arc<Node>> {
        let mut taken = Vec::new();
        for shard in &self.shards {
            let Shard { nodes, holds } = &mut *shard.0.lock();
            let leaving = nodes.extract_if(|file, node| chosen(node, holds.contains_key(file)));
            taken.extend(leaving.map(|(_, node)| node));
        }
        taken
    }

    /// Takes out the files used longest ago, up to `wanted` descriptors. A removed file that is
    /// held goes last, since it cannot be opened again.
    fn take_oldest(&self, wanted: usize) -> Vec<Arc<Node>> {
        let mut all = Vec::new();
        self.take_where(|node, held| {
            let rank = (held && node.is_removed(), node.last_used_ms());
            all.push((rank, node.descriptor_count(), node.handle));
            false
        });
        all.sort_unstable_by_key(|(rank, ..)| *rank);
        let mut freed = 0;
        let oldest = all.iter().take_while(|((irreplaceable, _), count, _)| {
            let wanted = if *irreplaceable { wanted / 2 } else { wanted };
            freed += count;
            freed - count < wanted
        });
        oldest.filter_map(|(.., file)| self.shard(file).lock().nodes.remove(file)).collect()
    }
}

impl Shared {
    /// Closes files that have left the table. A call under way on one keeps it open until it ends.
    fn close(&self, mut nodes: Vec<Arc<Node>>) {
        nodes.iter().for_each(|node| node.closing.store(true, SeqCst));
        self.nodes.caches.forget(nodes.iter().filter(|node| node.viewed.load(SeqCst)));
        // Those that need no sync do not wait for those that do.
        nodes.sort_by_cached_key(|node| node.is_dirty());
        for node in nodes {
            node.settle();
            self.record_closing(&node);
        }
    }

    pub(crate) fn close_where(&self, chosen: impl Fn(&Node) -> bool) {
        self.close(self.nodes.take_where(|node, _| chosen(node)));
    }

    pub(crate) fn close_one(&self, file: &Handle) {
        let node = self.nodes.shard(file).lock().nodes.remove(file);
        if let Some(node) = node {
            self.close(vec![node]);
        }
    }

    /// Says whether any file is left that will fall idle. A held file stays open while there is
    /// room, so that it can outlive its removal by a local program.
    pub(crate) fn close_idle(&self) -> bool {
        let (now, mut more) = (now_ms(), false);
        self.close(self.nodes.take_where(|node, held| {
            let idle = node.is_removed() || now.saturating_sub(node.last_used_ms()) >= IDLE_MS;
            more |= !idle && !held;
            idle && !held
        }));
        more
    }
}

impl Context<'_> {
    /// Call before opening a descriptor for the cache.
    pub(crate) fn make_room(&self) -> Result<()> {
        let store = self.store();
        let share = &store.descriptors.cached;
        if share.is_full() {
            // Closing a file can mean syncing it, or freeing its blocks.
            self.leave_loop_if(true)?;
            let alone = store.nodes.choosing.lock();
            if share.is_full() {
                let excess = share.in_use().saturating_sub(share.limit / 4 * 3);
                let oldest = store.nodes.take_oldest(excess).into_iter();
                let (slow, quick) = oldest.partition(|node| node.is_dirty());
                store.close(quick);
                // One slow disk must not hold up every call that needs room.
                drop(alone);
                store.close(slow);
            }
        }
        Ok(())
    }

    /// Puts a file in the table, unless it is there already.
    pub(crate) fn keep(&self, node: Node) -> Result<Arc<Node>> {
        let (nodes, node) = (&self.store().nodes, Arc::new(node));
        let mut shard = nodes.shard(&node.handle).lock();
        if self.export.is_removed() {
            return Err(Error::Stale);
        }
        let kept = Arc::clone(shard.nodes.entry(node.handle).or_insert_with(|| Arc::clone(&node)));
        drop(shard);
        kept.touch(now_ms(), Direction::Read);
        nodes.wake_sweeper();
        Ok(kept)
    }

    /// Says that a client has the file open: if it is removed meanwhile, it is still served. Costs
    /// no descriptor.
    pub fn hold(&self, file: &Handle) -> Hold {
        let nodes = Arc::clone(&self.store().nodes);
        *nodes.shard(file).lock().holds.entry(*file).or_default() += 1;
        Hold { nodes, file: *file }
    }
}

/// See [`Context::hold`]. Dropping it never waits.
pub struct Hold {
    nodes: Arc<Nodes>,
    file: Handle,
}

impl fmt::Debug for Hold {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("Hold").field(&self.file).finish()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) =
            self.nodes.shard(&self.file).lock().holds.entry(self.file)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        self.nodes.wake_sweeper();
    }
}
