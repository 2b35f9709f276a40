//! Pools of buffers in a few sizes, which grow under one budget and shrink when asked.

use std::alloc::{Layout, handle_alloc_error};
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::{fmt, slice};

use super::{MAX_BUFFER_BYTES, Slab};
use crate::sync::{LocalMutex, SharedMutex};

/// The larger sizes are a power of two and two pages, so that a WRITE fits with its headers.
const SIZES: [usize; 8] =
    [4 << 10, 8 << 10, 24 << 10, 72 << 10, 136 << 10, 264 << 10, 520 << 10, MAX_BUFFER_BYTES];

/// Small enough that one slab of every size fits the usual 8 MiB memlock limit.
const SLAB_BYTES: usize = 288 << 10;

/// The memory that a set of pools may map between them.
pub struct Budget {
    limit_bytes: usize,
    mapped_bytes: AtomicUsize,
    pools: SharedMutex<Vec<Weak<Shelves>>>,
}

impl Budget {
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self { limit_bytes, mapped_bytes: 0.into(), pools: SharedMutex::default() })
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    pub fn mapped_bytes(&self) -> usize {
        self.mapped_bytes.load(Relaxed)
    }

    /// Whether there is no room left for a slab of the largest size.
    #[inline]
    pub fn is_spent(&self) -> bool {
        self.mapped_bytes() > self.limit_bytes.saturating_sub(MAX_BUFFER_BYTES)
    }

    fn charge(&self, bytes: usize, limit_bytes: usize) -> bool {
        let within = |mapped: usize| Some(mapped + bytes).filter(|&sum| sum <= limit_bytes);
        self.mapped_bytes.fetch_update(Relaxed, Relaxed, within).is_ok()
    }

    pub(super) fn refund(&self, bytes: usize) {
        self.mapped_bytes.fetch_sub(bytes, Relaxed);
    }

    /// Takes back what other sizes and other pools hold but do not use.
    fn reclaim(&self) {
        let pools: Vec<_> = self.pools.lock().iter().filter_map(Weak::upgrade).collect();
        pools.iter().for_each(|shelves| shelves.trim());
    }
}

struct Piece {
    slab: Arc<Slab>,
    offset: usize,
}

struct Shelves {
    budget: Arc<Budget>,
    /// Free pieces of each size. The last one freed is the warmest, and goes out first.
    free: LocalMutex<[Vec<Piece>; SIZES.len()]>,
}

impl Shelves {
    fn trim(&self) {
        let mut unused = Vec::new();
        for (shelf, size) in self.free.lock().iter_mut().zip(SIZES) {
            let mut free_pieces = HashMap::<_, usize>::new();
            for piece in shelf.iter() {
                *free_pieces.entry(Arc::as_ptr(&piece.slab)).or_default() += 1;
            }
            let whole = pieces_per_slab(size);
            unused.extend(
                shelf.extract_if(.., |piece| free_pieces[&Arc::as_ptr(&piece.slab)] == whole),
            );
        }
        // Deregistering and unmapping are slow, so they happen here, outside the lock.
        drop(unused);
    }
}

fn pieces_per_slab(size: usize) -> usize {
    (SLAB_BYTES / size).max(1)
}

/// A source of buffers for one event loop and its workers, or for one client.
#[derive(Clone)]
pub struct Pool(Arc<Shelves>);

impl Pool {
    pub fn new(budget: Arc<Budget>) -> Self {
        let shelves = Arc::new(Shelves { budget, free: LocalMutex::default() });
        let mut pools = shelves.budget.pools.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(&shelves));
        drop(pools);
        Self(shelves)
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.0.budget
    }

    /// A buffer of `length` bytes, holding whatever its last user left there.
    ///
    /// `None` if the budget is spent or `length` exceeds [`MAX_BUFFER_BYTES`].
    #[inline]
    pub fn take(&self, length: usize) -> Option<Buffer> {
        self.take_within(length, self.0.budget.limit_bytes)
    }

    /// Like [`take`](Self::take), but overdraws the budget, for callers with a bound of their own.
    ///
    /// # Panics
    /// If `length` exceeds [`MAX_BUFFER_BYTES`].
    #[inline]
    pub fn take_anyway(&self, length: usize) -> Buffer {
        assert!(length <= MAX_BUFFER_BYTES);
        self.take_within(length, usize::MAX)
            .unwrap_or_else(|| handle_alloc_error(Layout::new::<[u8; MAX_BUFFER_BYTES]>()))
    }

    /// Unmaps every slab of which no buffer is in use.
    pub fn trim(&self) {
        self.0.trim();
    }

    fn take_within(&self, length: usize, limit_bytes: usize) -> Option<Buffer> {
        let shelf = SIZES.iter().position(|&size| length <= size)?;
        let free = self.0.free.lock()[shelf].pop();
        let piece = free.or_else(|| self.grow(shelf, limit_bytes))?;
        Some(Buffer { piece: ManuallyDrop::new(piece), shelf, length, home: self.0.clone() })
    }

    #[cold]
    fn grow(&self, shelf: usize, limit_bytes: usize) -> Option<Piece> {
        let (budget, size) = (&self.0.budget, SIZES[shelf]);
        let bytes = size * pieces_per_slab(size);
        if !budget.charge(bytes, limit_bytes) {
            budget.reclaim();
            budget.charge(bytes, limit_bytes).then_some(())?;
        }
        let slab = Slab::map(bytes, budget.clone()).inspect_err(|_| budget.refund(bytes)).ok()?;
        let slab = Arc::new(slab);
        let others = (size..bytes).step_by(size).map(|offset| Piece { slab: slab.clone(), offset });
        self.0.free.lock()[shelf].extend(others);
        Some(Piece { slab, offset: 0 })
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Pool").finish_non_exhaustive()
    }
}

/// Page-aligned bytes that go back to their pool when dropped.
pub struct Buffer {
    piece: ManuallyDrop<Piece>,
    shelf: usize,
    length: usize,
    home: Arc<Shelves>,
}

impl Buffer {
    #[inline]
    pub fn capacity(&self) -> usize {
        SIZES[self.shelf]
    }

    /// Sets the length to `length`, or to the capacity if that is less. No byte changes.
    #[inline]
    pub fn set_len(&mut self, length: usize) {
        self.length = length.min(self.capacity());
    }

    #[inline]
    pub fn slab(&self) -> &Arc<Slab> {
        &self.piece.slab
    }

    /// The first byte, for a device or the kernel to fill while an operation owns the buffer.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.piece.slab.memory().cast::<u8>().as_ptr().wrapping_add(self.piece.offset)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in a zero-initialised mapping that this buffer keeps alive, and
        // no other buffer covers it.
        unsafe { slice::from_raw_parts(self.address(), self.length) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.address(), self.length) }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let piece = unsafe { ManuallyDrop::take(&mut self.piece) };
        self.home.free.lock()[self.shelf].push(piece);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Buffer").field("length", &self.length).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::buffer::PAGE_BYTES;

    #[test]
    fn buffers_are_aligned_and_do_not_overlap() {
        let pool = Pool::new(Budget::new(usize::MAX));
        let lengths = [0, 1, 4096, 4097, 65536, 1 << 20, MAX_BUFFER_BYTES].repeat(5);
        let mut buffers: Vec<_> = lengths.iter().map(|&n| pool.take(n).unwrap()).collect();
        for (mark, buffer) in buffers.iter_mut().enumerate() {
            buffer.fill(mark as u8);
        }
        for (mark, buffer) in buffers.iter().enumerate() {
            assert_eq!((buffer.len(), buffer.address().addr() % PAGE_BYTES), (lengths[mark], 0));
            assert!(**buffer == vec![mark as u8; buffer.len()]);
        }
        assert!(pool.take(MAX_BUFFER_BYTES + 1).is_none());
    }

    #[test]
    fn one_pool_gets_what_another_no_longer_uses() {
        let budget = Budget::new(MAX_BUFFER_BYTES);
        let (first, second) = (Pool::new(budget.clone()), Pool::new(budget));
        let held = first.take(1 << 20).unwrap();
        assert!(second.take(1).is_none());
        drop(held);
        assert!(second.take(1).is_some());
    }

    #[test]
    fn trimming_frees_a_slab_and_its_attachments_once_it_is_unused() {
        let pool = Pool::new(Budget::new(usize::MAX));
        let (buffer, registration) = (pool.take(1).unwrap(), Arc::new(()));
        buffer.slab().with_attachment(1, || Ok::<_, ()>(registration.clone()), |_| ()).unwrap();
        pool.trim();
        assert_eq!(
            (pool.budget().mapped_bytes(), Arc::strong_count(&registration)),
            (SLAB_BYTES, 2)
        );
        drop(buffer);
        pool.trim();
        assert_eq!((pool.budget().mapped_bytes(), Arc::strong_count(&registration)), (0, 1));
    }
}
