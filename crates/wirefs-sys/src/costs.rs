//! Counts, per thread, the two things that the fast path must not do.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    static SHARED_LOCKS: Cell<u64> = const { Cell::new(0) };
}

/// What the calling thread has done since it started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Costs {
    /// Stays 0 unless [`CountingAllocator`] is the global allocator.
    pub allocations: u64,
    pub shared_locks: u64,
}

impl Costs {
    #[inline]
    pub fn of_this_thread() -> Self {
        Self { allocations: ALLOCATIONS.get(), shared_locks: SHARED_LOCKS.get() }
    }
}

#[inline]
pub(crate) fn count_shared_lock() {
    SHARED_LOCKS.set(SHARED_LOCKS.get() + 1);
}

#[inline]
fn count_allocation() {
    ALLOCATIONS.set(ALLOCATIONS.get() + 1);
}

/// The system's allocator, counted.
pub struct CountingAllocator;

// SAFETY: every call goes to `System` unchanged, and the counter neither allocates nor unwinds.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count_allocation();
        // SAFETY: the caller keeps `GlobalAlloc`'s contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count_allocation();
        // SAFETY: the caller keeps `GlobalAlloc`'s contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count_allocation();
        // SAFETY: the caller keeps `GlobalAlloc`'s contract.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps `GlobalAlloc`'s contract.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Gives the kernel back the heap that a burst of work left free.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes no pointer and may be called at any time.
    unsafe {
        libc::malloc_trim(0);
    }
}
