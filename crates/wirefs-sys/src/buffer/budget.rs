//! How much memory buffers may take, and how it is shared out.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::Waker;

use super::MAX_BUFFER_BYTES;
use crate::sync::LocalMutex;

/// One client may hold this many times what is free. So a greedy client gets two thirds, two get
/// two fifths each, and something is always left for the next.
const HELD_PER_FREE: usize = 2;
/// The last sixteenth goes only to those that have queued for it.
const RESERVE_DIVISOR: usize = 16;
const LEAST_PART_BYTES: usize = 2 * MAX_BUFFER_BYTES;

/// How a buffer was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Charge {
    Granted,
    /// Without asking. These never make a grant wait, since their holders may be waiting for one.
    Overdrawn,
}

/// The bytes of the buffers that are in use.
#[derive(Default)]
pub(super) struct Usage([AtomicUsize; 2]);

impl Usage {
    #[inline]
    pub fn of(&self, charge: Charge) -> &AtomicUsize {
        &self.0[charge as usize]
    }

    #[inline]
    fn bytes(&self, charge: Charge) -> usize {
        self.of(charge).load(SeqCst)
    }
}

/// The memory that a set of pools may use between them.
#[repr(align(128))]
pub struct Budget {
    limit_bytes: usize,
    mapped_bytes: AtomicUsize,
    pub(super) usage: Usage,
    whole: Option<Arc<Budget>>,
    is_wanted: AtomicBool,
    waiter: LocalMutex<Option<Waker>>,
}

impl Budget {
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        Self::within(None, limit_bytes)
    }

    /// One of `parts` equal parts, which runs out by itself and shares nothing with the others.
    pub fn part(self: &Arc<Self>, parts: usize) -> Arc<Self> {
        Self::within(Some(self.clone()), (self.limit_bytes / parts).max(LEAST_PART_BYTES))
    }

    fn within(whole: Option<Arc<Self>>, limit_bytes: usize) -> Arc<Self> {
        let (mapped_bytes, usage, is_wanted, waiter) = Default::default();
        Arc::new(Self { limit_bytes, mapped_bytes, usage, whole, is_wanted, waiter })
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    /// With those of its parts.
    pub fn mapped_bytes(&self) -> usize {
        self.mapped_bytes.load(Relaxed)
    }

    /// Wakes `waker` when a granted buffer is next dropped. It replaces any earlier one.
    pub fn wake_on_release(&self, waker: &Waker) {
        *self.waiter.lock() = Some(waker.clone());
        self.is_wanted.store(true, SeqCst);
    }

    #[inline]
    pub(super) fn note_release(&self) {
        if self.is_wanted.load(SeqCst) && self.is_wanted.swap(false, SeqCst) {
            let waiter = self.waiter.lock().take();
            waiter.into_iter().for_each(Waker::wake);
        }
    }

    pub(super) fn fits(&self, bytes: usize) -> bool {
        let used = self.usage.bytes(Charge::Granted) + self.usage.bytes(Charge::Overdrawn);
        used + bytes <= self.limit_bytes
    }

    /// Whether a client that holds `held` may be granted `bytes` more.
    #[inline]
    pub(super) fn allows(&self, held: &Usage, bytes: usize, has_queued: bool) -> bool {
        let reserve = if has_queued { 0 } else { self.limit_bytes / RESERVE_DIVISOR };
        let free = (self.limit_bytes - reserve).checked_sub(self.usage.bytes(Charge::Granted));
        free.and_then(|free| free.checked_sub(bytes))
            .is_some_and(|free| held.bytes(Charge::Granted) / HELD_PER_FREE <= free)
    }

    /// Whether a client that holds `held` is within its share of overdrafts, which have half as
    /// much again as the limit.
    #[inline]
    pub(super) fn allows_overdraft(&self, held: &Usage) -> bool {
        let free = (self.limit_bytes / 2).checked_sub(self.usage.bytes(Charge::Overdrawn));
        free.is_some_and(|free| held.bytes(Charge::Overdrawn) / HELD_PER_FREE <= free)
    }

    pub(super) fn note_mapped(&self, bytes: usize) {
        self.mapped_bytes.fetch_add(bytes, Relaxed);
        self.whole.iter().for_each(|whole| whole.note_mapped(bytes));
    }

    pub(super) fn note_unmapped(&self, bytes: usize) {
        self.mapped_bytes.fetch_sub(bytes, Relaxed);
        self.whole.iter().for_each(|whole| whole.note_unmapped(bytes));
    }
}
