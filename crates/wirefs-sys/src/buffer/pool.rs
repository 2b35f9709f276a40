//! Pools of buffers in a few sizes, which grow under a budget and shrink when asked.

use std::alloc::{Layout, handle_alloc_error};
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::{fmt, slice};

use super::budget::{Budget, Charge, Usage};
use super::slab::{HUGE_PAGE_BYTES, Slab};
use super::{MAX_BUFFER_BYTES, MAX_PAYLOAD_BYTES};
use crate::sync::LocalMutex;

/// The larger sizes are a power of two and two pages, so that a WRITE fits with its headers.
const SIZES: [usize; 8] =
    [4 << 10, 8 << 10, 24 << 10, 72 << 10, 136 << 10, 264 << 10, 520 << 10, MAX_BUFFER_BYTES];

/// Small enough that one slab of every size fits the usual 8 MiB memlock limit.
const SMALL_SLAB_BYTES: usize = 288 << 10;
/// Once one size has this much, each new slab doubles it, on huge pages, up to the largest.
const LARGE_SLABS_FROM_BYTES: usize = 4 << 20;
const LARGEST_SLAB_BYTES: usize = 32 << 20;

struct Piece {
    slab: Arc<Slab>,
    offset: usize,
}

/// The pieces of one size.
#[derive(Default)]
struct FreeList {
    /// The last one freed is the warmest, and goes out first.
    pieces: Vec<Piece>,
    mapped_bytes: usize,
}

#[derive(Default)]
struct FreeLists(LocalMutex<[FreeList; SIZES.len()]>);

impl FreeLists {
    /// Takes out the slabs of which no buffer is in use. Dropping them is slow.
    fn remove_unused(&self) -> Vec<Piece> {
        let mut unused = Vec::new();
        for (list, size) in self.0.lock().iter_mut().zip(SIZES) {
            let mut counts = HashMap::<_, usize>::new();
            for piece in &list.pieces {
                *counts.entry(Arc::as_ptr(&piece.slab)).or_default() += 1;
            }
            let is_unused =
                |piece: &mut Piece| counts[&Arc::as_ptr(&piece.slab)] == piece.slab.bytes() / size;
            for piece in list.pieces.extract_if(.., is_unused) {
                list.mapped_bytes -= if piece.offset == 0 { piece.slab.bytes() } else { 0 };
                unused.push(piece);
            }
        }
        unused
    }
}

struct Source {
    budget: Arc<Budget>,
    free: Arc<FreeLists>,
    /// What one client holds, if this is that client's share.
    share: Option<Arc<Usage>>,
}

/// A source of buffers.
#[derive(Clone)]
pub struct Pool(Arc<Source>);

impl Pool {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self(Arc::new(Source { budget, free: Arc::default(), share: None }))
    }

    /// The same buffers for one client among many, who can never take them all.
    pub fn new_share(&self) -> Self {
        let (budget, free) = (self.0.budget.clone(), self.0.free.clone());
        Self(Arc::new(Source { budget, free, share: Some(Arc::default()) }))
    }

    /// The same share, in slabs that no other pool uses.
    pub fn with_own_slabs(&self) -> Self {
        let (budget, share) = (self.0.budget.clone(), self.0.share.clone());
        Self(Arc::new(Source { budget, free: Arc::default(), share }))
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.0.budget
    }

    #[inline]
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// What this share holds, without overdrafts.
    #[inline]
    pub fn granted_bytes(&self) -> usize {
        self.0.share.as_ref().map_or(0, |held| held.of(Charge::Granted).load(SeqCst))
    }

    /// Whether a clone or a buffer of this pool exists.
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Whether this share could take another payload, and has not overdrawn too much.
    #[inline]
    pub fn has_room(&self) -> bool {
        let Source { budget, share, .. } = &*self.0;
        self.allows(MAX_PAYLOAD_BYTES, false)
            && share.as_ref().is_none_or(|held| budget.allows_overdraft(held))
    }

    /// A buffer of `length` bytes, holding whatever its last user left there.
    ///
    /// `None` if the budget or the share is spent, or `length` exceeds [`MAX_BUFFER_BYTES`].
    #[inline]
    pub fn take(&self, length: usize) -> Option<Buffer> {
        self.allows(length, false).then(|| self.take_as(length, Charge::Granted))?
    }

    /// Like [`take`](Self::take), for one who has queued. It reaches the budget's reserve.
    pub fn take_in_turn(&self, length: usize) -> Option<Buffer> {
        self.allows(length, true).then(|| self.take_as(length, Charge::Granted))?
    }

    /// Like [`take`](Self::take), but overdraws the budget, for callers with a bound of their own.
    ///
    /// # Panics
    /// If `length` exceeds [`MAX_BUFFER_BYTES`].
    #[inline]
    pub fn take_anyway(&self, length: usize) -> Buffer {
        assert!(length <= MAX_BUFFER_BYTES);
        self.take_as(length, Charge::Overdrawn)
            .unwrap_or_else(|| handle_alloc_error(Layout::new::<[u8; MAX_BUFFER_BYTES]>()))
    }

    /// Unmaps every slab of which no buffer is in use.
    pub fn trim(&self) {
        drop(self.0.free.remove_unused());
    }

    /// The same on a thread of its own, since deregistering can take milliseconds.
    pub fn trim_in_background(&self) {
        let unused = self.0.free.remove_unused();
        if !unused.is_empty() {
            // If no thread can start, they are dropped here.
            let _ = std::thread::Builder::new().name("wirefs-unmap".into()).spawn(|| drop(unused));
        }
    }

    #[inline]
    fn allows(&self, length: usize, has_queued: bool) -> bool {
        match &self.0.share {
            Some(held) => self.0.budget.allows(held, length, has_queued),
            None => self.0.budget.fits(length),
        }
    }

    fn take_as(&self, length: usize, charge: Charge) -> Option<Buffer> {
        let class = SIZES.iter().position(|&size| length <= size)?;
        let free = self.0.free.0.lock()[class].pieces.pop();
        let piece = ManuallyDrop::new(free.or_else(|| self.grow(class))?);
        for usage in self.0.usages() {
            usage.of(charge).fetch_add(SIZES[class], SeqCst);
        }
        Some(Buffer { piece, class, length, charge, source: self.0.clone() })
    }

    #[cold]
    fn grow(&self, class: usize) -> Option<Piece> {
        let (budget, size) = (&self.0.budget, SIZES[class]);
        let mapped_bytes = self.0.free.0.lock()[class].mapped_bytes;
        let large_bytes = mapped_bytes.min(LARGEST_SLAB_BYTES).min(budget.limit_bytes() / 16);
        let bytes = match large_bytes {
            LARGE_SLABS_FROM_BYTES.. => large_bytes / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES,
            _ => size * (SMALL_SLAB_BYTES / size).max(1),
        };
        if budget.mapped_bytes() + bytes > budget.limit_bytes() {
            if self.0.share.is_some() { self.trim_in_background() } else { self.trim() }
        }
        let slab = Arc::new(Slab::map(bytes, budget.clone()).ok()?);
        let piece = |index| Piece { slab: slab.clone(), offset: index * size };
        let list = &mut self.0.free.0.lock()[class];
        list.mapped_bytes += bytes;
        list.pieces.extend((1..bytes / size).rev().map(piece));
        Some(piece(0))
    }
}

impl Source {
    #[inline]
    fn usages(&self) -> impl Iterator<Item = &Usage> {
        [&self.budget.usage].into_iter().chain(self.share.as_deref())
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
    class: usize,
    length: usize,
    charge: Charge,
    source: Arc<Source>,
}

impl Buffer {
    #[inline]
    pub fn capacity(&self) -> usize {
        SIZES[self.class]
    }

    /// Whether others may be waiting for it: it was not taken as an overdraft.
    pub fn is_granted(&self) -> bool {
        self.charge == Charge::Granted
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
        self.source.free.0.lock()[self.class].pieces.push(piece);
        for usage in self.source.usages() {
            usage.of(self.charge).fetch_sub(self.capacity(), SeqCst);
        }
        if self.charge == Charge::Granted {
            self.source.budget.note_release();
        }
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
    fn greedy_clients_always_leave_something_for_the_next() {
        let pool = Pool::new(Budget::new(256 << 20));
        let take_all = |_| {
            let share = pool.new_share();
            std::iter::from_fn(|| share.take(1 << 20)).collect::<Vec<_>>()
        };
        let held: Vec<_> = (0..4).map(take_all).collect();
        assert!((150..171).contains(&held[0].len()), "{}", held[0].len());
        assert!(held.iter().all(|buffers| !buffers.is_empty()));
        let late = pool.new_share();
        let queued: Vec<_> = std::iter::from_fn(|| late.take_in_turn(1 << 20)).collect();
        assert!(queued.len() > 8 && !late.has_room());
        drop((held, queued));
        assert!(late.has_room(), "what is mapped but free must not count");
    }

    #[test]
    fn a_busy_pool_has_few_slabs_and_they_start_on_huge_pages() {
        let pool = Pool::new(Budget::new(usize::MAX));
        let buffers: Vec<_> = (0..200).map(|_| pool.take_anyway(1 << 20)).collect();
        let mut slabs: Vec<_> = buffers.iter().map(|it| it.slab().memory().addr().get()).collect();
        slabs.dedup();
        assert!(slabs.len() < 16, "{}", slabs.len());
        assert!(slabs[4..].iter().all(|start| start % HUGE_PAGE_BYTES == 0));
        drop(buffers);
        pool.trim();
        assert_eq!(pool.budget().mapped_bytes(), 0);
    }

    #[test]
    fn trimming_frees_a_slab_and_its_attachments_once_it_is_unused() {
        let pool = Pool::new(Budget::new(usize::MAX));
        let (buffer, registration) = (pool.take(1).unwrap(), Arc::new(()));
        buffer.slab().with_attachment(1, || Ok::<_, ()>(registration.clone()), |_| ()).unwrap();
        pool.trim();
        assert_eq!(
            (pool.budget().mapped_bytes(), Arc::strong_count(&registration)),
            (SMALL_SLAB_BYTES, 2)
        );
        drop(buffer);
        pool.trim();
        assert_eq!((pool.budget().mapped_bytes(), Arc::strong_count(&registration)), (0, 1));
    }
}
