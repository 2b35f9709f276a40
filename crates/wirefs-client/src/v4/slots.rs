//! The client's half of a session's slot table (RFC 8881 §2.10.6.1).
//!
//! A slot is taken and given back without a lock. Only when none is free do callers queue, and
//! they are then served in order.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use tokio::sync::oneshot;
use wirefs_sys::sync::LocalMutex;

/// Read and written only by its holder.
struct Slot {
    /// Of the next call, or of the one in doubt.
    sequence: AtomicU32,
    /// A call was sent and no reply was seen, so the server may or may not have moved on.
    in_doubt: AtomicBool,
}

pub(super) struct Slots {
    slots: Vec<Slot>,
    /// A bit for each free slot.
    free: Vec<AtomicU64>,
    has_waiters: AtomicBool,
    waiters: LocalMutex<VecDeque<oneshot::Sender<u32>>>,
}

impl Slots {
    pub fn new(count: u32) -> Self {
        let slot = |_| Slot { sequence: AtomicU32::new(1), in_doubt: AtomicBool::new(false) };
        let word = |first: u32| AtomicU64::new(u64::MAX >> (64 - (count - first).min(64)));
        Self {
            slots: (0..count).map(slot).collect(),
            free: (0..count).step_by(64).map(word).collect(),
            has_waiters: AtomicBool::new(false),
            waiters: LocalMutex::default(),
        }
    }

    pub fn count(&self) -> u32 {
        self.slots.len() as u32
    }

    pub async fn take(&self) -> Held<'_> {
        if !self.has_waiters.load(SeqCst)
            && let Some(id) = self.take_lowest()
        {
            return Held { table: self, id };
        }
        let (sender, receiver) = oneshot::channel();
        let mut waiter = Waiter { table: self, receiver };
        {
            let mut waiters = self.waiters.lock();
            waiters.push_back(sender);
            self.has_waiters.store(true, SeqCst);
        }
        self.serve_waiters();
        let id = (&mut waiter.receiver).await.expect("the table outlives its waiters");
        Held { table: self, id }
    }

    fn take_lowest(&self) -> Option<u32> {
        self.free.iter().zip((0..).step_by(64)).find_map(|(word, first)| {
            let without_lowest = |bits: u64| Some(bits & bits.checked_sub(1)?);
            Some(first + word.fetch_update(SeqCst, SeqCst, without_lowest).ok()?.trailing_zeros())
        })
    }

    fn mark_free(&self, id: u32) {
        self.free[id as usize / 64].fetch_or(1 << (id % 64), SeqCst);
    }

    fn give_back(&self, id: u32) {
        self.mark_free(id);
        if self.has_waiters.load(SeqCst) {
            self.serve_waiters();
        }
    }

    #[cold]
    fn serve_waiters(&self) {
        let mut waiters = self.waiters.lock();
        while !waiters.is_empty()
            && let Some(id) = self.take_lowest()
        {
            if let Some(Err(id)) = waiters.pop_front().map(|waiter| waiter.send(id)) {
                self.mark_free(id);
            }
        }
        self.has_waiters.store(!waiters.is_empty(), SeqCst);
    }
}

/// Gives back a slot that arrives for a call that is then dropped.
struct Waiter<'a> {
    table: &'a Slots,
    receiver: oneshot::Receiver<u32>,
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.receiver.close();
        if let Ok(id) = self.receiver.try_recv() {
            self.table.give_back(id);
        }
    }
}

/// A slot in use. It goes back to the table when dropped, with any doubt that it carries.
pub(super) struct Held<'a> {
    table: &'a Slots,
    id: u32,
}

impl Held<'_> {
    fn slot(&self) -> &Slot {
        &self.table.slots[self.id as usize]
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn is_in_doubt(&self) -> bool {
        self.slot().in_doubt.load(Relaxed)
    }

    /// The sequence id for a call that is about to be sent.
    pub fn begin(&mut self) -> u32 {
        self.slot().in_doubt.store(true, Relaxed);
        self.slot().sequence.load(Relaxed)
    }

    /// The server has used the sequence id up.
    pub fn advance(&mut self) {
        let Slot { sequence, in_doubt } = self.slot();
        sequence.store(sequence.load(Relaxed).wrapping_add(1), Relaxed);
        in_doubt.store(false, Relaxed);
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.table.give_back(self.id);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn waiters_are_served_in_order_and_a_dropped_one_loses_no_slot() {
        let slots = Slots::new(70);
        let mut held: Vec<_> = (0..70).map(|_| slots.take().now_or_never().unwrap()).collect();
        assert!(held.iter().map(Held::id).eq(0..70));
        let [mut first, mut second, mut third] = [(); 3].map(|()| Box::pin(slots.take()));
        for waiter in [&mut first, &mut second, &mut third] {
            assert!(waiter.now_or_never().is_none());
        }
        held.pop();
        assert!(slots.take().now_or_never().is_none() && (&mut second).now_or_never().is_none());
        drop(first);
        let served = second.now_or_never().unwrap();
        assert!(served.id() == 69 && (&mut third).now_or_never().is_none());
        drop((third, served));
        assert_eq!(slots.take().now_or_never().unwrap().id(), 69);
    }
}
