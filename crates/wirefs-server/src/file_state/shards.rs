//! A map by file, in parts that are locked one at a time.

use std::hash::BuildHasher;
use std::sync::MutexGuard;

use rustc_hash::{FxBuildHasher, FxHashMap};
use wirefs_store::FileId;
use wirefs_sys::sync::SharedMutex;

const SHARDS: usize = 256;

#[repr(align(128))]
struct Shard<T>(SharedMutex<FxHashMap<FileId, T>>);

pub struct Shards<T>(Box<[Shard<T>]>);

impl<T> Default for Shards<T> {
    fn default() -> Self {
        Self((0..SHARDS).map(|_| Shard(SharedMutex::default())).collect())
    }
}

impl<T> Shards<T> {
    pub fn of(&self, file: FileId) -> MutexGuard<'_, FxHashMap<FileId, T>> {
        // A shard's own map uses both ends of the hash.
        self.0[(FxBuildHasher.hash_one(file) >> 32) as usize % SHARDS].0.lock()
    }
}

/// Also gives memory back after a burst.
pub fn remove<T>(shard: &mut FxHashMap<FileId, T>, file: FileId) {
    shard.remove(&file);
    if shard.capacity() > 8 * (shard.len() + 8) {
        shard.shrink_to(2 * shard.len());
    }
}
