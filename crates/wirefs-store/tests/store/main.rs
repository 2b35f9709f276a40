//! The store, through its public calls, on real folders.
//!
//! Each test runs in the temporary folder and in `/dev/shm`, or else in each folder of the
//! colon-separated `WIREFS_TEST_FOLDERS`. Tests that need root are ignored by default;
//! `lab/storage/file-systems` runs them, and runs everything on more file systems.

mod data;
mod descriptors;
mod durability;
mod handles;
mod names;
mod privileged;
mod served;
mod surroundings;

use wirefs_sys::costs::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;
